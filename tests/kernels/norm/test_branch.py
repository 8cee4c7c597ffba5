"""`add_branch`, against the formula in fp64."""

import pytest
import torch

import vllm_rocm
from tests.support import PRIVATE, assert_exact, each_half, launching, refused
from vllm_rocm._ops.branch import ADD_BRANCH

NAMES = "residual branch weight eps offset second first_weight second_weight scale next_weight next_eps next_offset"


def call(backend, width, dtype, rows=3):
    residual, branch, second = backend.randn(3, rows, width, dtype=dtype)
    weight, first_weight, second_weight, next_weight = backend.randn(4, width, dtype=dtype)
    scale = backend.full((1,), 0.37, torch.float32)
    values = residual, branch, weight, 0.1, 1.0, 5 * second, first_weight, second_weight, scale, next_weight, 0.5, 0.0
    return dict(zip(NAMES.split(), values, strict=True))


def normed(x, weight, eps, offset):
    return torch.nn.functional.rms_norm(x.double(), x.shape[1:], weight.double() + offset, eps)


def assert_rounded(got, exact):
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps / 2 + 1e-5, atol=1e-5)


@each_half
@pytest.mark.parametrize("width", [8, 1032, 8192])
@pytest.mark.parametrize("branches", [1, 2])
@pytest.mark.differs_by_wave
def test_each_result_is_rounded_once(backend, guard, guarded_results, dtype, width, branches):
    given = call(backend, width, dtype)
    given = {name: guard(each, pad=8) if torch.is_tensor(each) else each for name, each in given.items()}
    branch = given["branch"]
    if branches == 2:
        branch = normed(branch, given["first_weight"], 0.1, 1) + normed(given["second"], given["second_weight"], 0.1, 1)
    else:
        given |= dict.fromkeys(["second", "first_weight", "second_weight"])
    with launching("add_normed_branch"):
        out, following = PRIVATE.add_branch(*given.values())
    assert_rounded(out, (given["residual"] + normed(branch, given["weight"], 0.1, 1)) * given["scale"])
    assert_rounded(following, normed(out, given["next_weight"], 0.5, 0))
    alone, nothing = PRIVATE.add_branch(*(given | {"next_weight": None}).values())
    assert_exact(alone, out)
    assert not len(nothing)


def test_a_sum_beyond_float16_that_the_scale_brings_back(one_backend):
    given = call(one_backend, 64, torch.float16)
    given["residual"].fill_(6e4)
    given["weight"].fill_(1e4)
    out, following = PRIVATE.add_branch(*given.values())
    assert out.max() > 0.37 * 65504 and out.isfinite().all() and following.isfinite().all()


def test_no_rows_and_a_width_that_the_kernel_lacks(one_backend):
    assert PRIVATE.add_branch(*call(one_backend, 8, torch.float16, 0).values())[0].shape == (0, 8)
    with vllm_rocm.trace() as calls:
        ADD_BRANCH(*call(one_backend, 8200, torch.float16).values())
    assert calls[0].op == "torch" and "up to 8192" in calls[0].reason


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("branch", lambda x: x[1:], "branch has shape"),
        ("second", lambda x: x.float(), "second has dtype"),
        ("second_weight", lambda x: None, "second came alone"),
        ("next_weight", lambda x: x[8:], "next_weight"),
        ("scale", lambda x: x[:0], "scale"),
        ("next_eps", lambda x: -1.0, "epsilon is -1"),
    ],
)
def test_bad_arguments_are_refused(one_backend, name, spoil, message):
    given = call(one_backend, 64, torch.float16)
    with refused(message):
        PRIVATE.add_branch(*(given | {name: spoil(given[name])}).values())
