import pytest
import torch

from tests.kernels.gemm.dense_ops import DENSE_OPS
from tests.support import OPS, assert_exact, assert_sums, needs_simulator, product, refused

F16 = torch.float16


@pytest.fixture(params=DENSE_OPS, ids=lambda op: op.name)
def op(request, one_backend):
    if not request.param.takes(one_backend, F16, 1, 4, 32):
        pytest.skip("not on this arch")
    return request.param


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, w: (x.float(), w.float()), "has dtype float32; expected float16"),
        (lambda x, w: (x.int(), w), "has dtype int32; expected float16"),
        (lambda x, w: (x, w.bfloat16()), "has dtype bfloat16; expected that of .*, float16"),
        (lambda x, w: (x[0], w), r"has shape \[32\]; expected rank 2"),
        (lambda x, w: (x, w[None]), r"has shape \[1, 4, 32\]; expected rank 2"),
        (lambda x, w: (x[:, :16], w), r"has shape \[1, 16\]; expected k = 32"),
        (lambda x, w: (x.repeat(129, 1), w), "has n = 129 tokens"),
        (lambda x, w: (x.repeat(1, 2)[:, ::2], w), "expected a last stride of 1"),
        (lambda x, w: (x, w.repeat(1, 2)[:, :36].contiguous()[:, :32]), "has rows aligned to 8 bytes"),
    ],
)
def test_bad_input_is_refused_and_the_next_call_works(one_backend, op, spoil, message):
    x = one_backend.ints(1, 32, dtype=F16)
    w = one_backend.ints(4, 32, dtype=F16)
    exact = product(x, w)
    spoiled = spoil(x, w)
    with refused(f"{op.name}: .*{message}"):
        op(*spoiled)
    assert_exact(op(x, w), exact)


def test_the_most_tokens_and_one_more(one_backend, op):
    x = one_backend.ints(op.max_n + 1, 32, dtype=F16)
    w = one_backend.ints(4, 32, dtype=F16)
    assert_sums(op(x[:-1], w), product(x[:-1], w))
    with refused("tokens"):
        op(x, w)


def test_empty_operands(one_backend, op):
    for n, m, k in [(1, 0, 32), (1, 4, 0)] + [(0, 4, 32)] * (op.name != "LLMM1"):
        y = op(one_backend.full((n, k), 1, F16), one_backend.full((m, k), 1, F16))
        assert y.shape == (n, m) and not y.any()


def test_bias_dtype(one_backend):
    x = one_backend.ints(1, 32, dtype=F16)
    with refused("skinny_gemm: bias has dtype float32"):
        OPS.skinny_gemm(x, x, one_backend.full((1,), 0, torch.float32))


@pytest.mark.parametrize(("m", "k", "message"), [(6, 32, "m = 6"), (4, 40, "k = 40")])
def test_rdna_gemm_smallm_raises_outside_its_limits(one_backend, m, k, message):
    with refused(message):
        OPS.rdna_gemm_smallm(one_backend.ints(9, k, dtype=F16), one_backend.ints(m, k, dtype=F16))


@needs_simulator
@pytest.mark.parametrize("dense_op", DENSE_OPS, ids=lambda op: op.name)
def test_cpu_tensors_outside_simulate(dense_op):
    with refused("is on device cpu"):
        dense_op(torch.ones(1, 32, dtype=F16), torch.ones(4, 32, dtype=F16))


def test_opcheck(one_backend, op):
    x, w, bias = (one_backend.ints(*shape, dtype=F16) for shape in ((1, 32), (4, 32), (4,)))
    arguments = {
        "LLMM1": (w, x, 4),
        "wvSplitK": (w, x, bias, 8),
        "wvSplitKrc": (x, w, bias, 8),
        "rdna_gemm_smallm": (x, w),
    }
    torch.library.opcheck(getattr(OPS, op.name).default, arguments.get(op.name, (x, w, bias)))
