"""The two launches of a hyper-connection, against its formula in fp64."""

import pytest
import torch
import torch.nn.functional as F

import vllm_rocm
from tests.kernels.gemm.weights import FP8_LAYOUTS, small
from tests.support import (
    HALVES,
    PRIVATE,
    assert_exact,
    assert_sums,
    demanded,
    each_half,
    launching,
    needs_gpu,
    refused,
    rows_far_apart,
)
from vllm_rocm._ops.core import verify
from vllm_rocm._ops.hyper.connection import HYPER_CONNECTION
from vllm_rocm._weights.block.types import TYPES_BY_NAME

F16, BF16 = HALVES
ONE_FOR_EACH_KERNEL = ("dense", "int4 128", "int4 32", "fp8 block", "mxfp4", "q8_0")


def weight_of(backend, name, m, k, dtype):
    """Its operands, and its exact values."""
    if name == "dense":
        values = backend.ints(m, k, dtype=dtype)
        return (0, values, m), values.double()
    known = small(name, m, k, backend.device)
    return known.raw, known.values


class Call:
    """After the injection each stream is a power of two with random signs, so its norm and the logits are exact."""

    def __init__(self, backend, tokens, streams, width, rank, dtype=F16, formats=("dense", "dense")):
        columns = streams * width
        self.streams, self.eps, self.offset = streams, 0.0, 0.0
        signs = backend.randn(tokens, streams, width, dtype=dtype).sign().add(0.5).sign()
        target = signs * backend.ints(tokens, streams, 1, dtype=dtype, bound=2).exp2()
        self.branch = backend.ints(tokens, width, dtype=dtype)
        choices = backend.ints(tokens, streams, dtype=dtype, bound=1)
        self.logits = 1000 * choices  # Their weights are 0, 1 and 2.
        self.x = (target - (choices[:, :, None] + 1) * self.branch[:, None]).flatten(1)
        self.down, self.down_values = weight_of(backend, formats[0], rank, columns, dtype)
        self.up, self.up_values = weight_of(backend, formats[1], columns, rank, dtype)
        self.inject = backend.ints(streams, columns, dtype=dtype)
        # The gates then vary by about one, where the sigmoid hides no error.
        spread = self.down_values.std() * self.up_values.std() * (columns * rank) ** 0.5 / streams
        self.unit = 2.0 ** -int(spread.log2())
        self.norm_weight = backend.ints(columns, dtype=dtype, bound=2) * self.unit

    def arguments(self):
        norm = self.norm_weight, self.streams, self.eps, self.offset
        return self.x, self.branch, self.logits, *norm, *self.down, self.inject, *self.up

    def expected(self):
        streams = self.streams
        if self.x is None:
            x = self.branch.repeat(1, streams)
        elif self.branch is None:
            x = self.x
        else:
            weights = 1 if self.logits is None else 2 * torch.sigmoid(self.logits.double() / streams)[:, :, None]
            x = (self.x.unflatten(1, (streams, -1)) + weights * self.branch[:, None].double()).flatten(1)
            x = x.to(self.x.dtype)
        rows = x.double().unflatten(1, (streams, -1))
        factors = self.norm_weight.double().view(-1, rows.shape[2]) + self.offset
        normed = (rows * (rows.square().mean(2, keepdim=True) + self.eps).rsqrt() * factors).flatten(1)
        gates = torch.sigmoid(F.silu(normed @ self.down_values.T / streams) @ self.up_values.T)
        inject = self.down_values[:0] if self.inject is None else self.inject.double()
        return x, (gates * normed).unflatten(1, (streams, -1)).mean(1), normed @ inject.T

    def run(self):
        with launching("hyper_down") as launches:
            results = HYPER_CONNECTION(*self.arguments())
        assert [launch.kernel.split("_")[1] for launch in launches] == ["down", "up"]
        self.kernels = {launch.kernel for launch in launches}
        return results

    def check(self, *, are_logits_exact=True):
        (x, mixed, logits), expected = self.run(), self.expected()
        assert_exact(x, expected[0])
        # fp16 has no room for a mix this small, so the bound allows for its last place.
        error = (mixed.double() - expected[1]).norm(dim=1) - 2**-25 * mixed.shape[1] ** 0.5
        assert (error <= torch.finfo(x.dtype).eps * expected[1].norm(dim=1)).all()
        if are_logits_exact:
            assert_sums(logits.double() / self.unit, expected[2].to(x.dtype).double() / self.unit)
        else:
            assert verify.overall_error([logits], [expected[2]]) <= torch.finfo(x.dtype).eps


def test_every_kernel(backend, guarded_results):
    kernels = set()
    for dtype in HALVES:
        for name in ONE_FOR_EACH_KERNEL:
            call = Call(backend, 3, 2, 64, 128, dtype, (name, name))
            call.check()
            kernels |= call.kernels
    assert kernels == demanded(backend.arch, "hyper_")


OTHER_FORMATS = (*TYPES_BY_NAME, "int8 128", "int4 64", *FP8_LAYOUTS)


def check_format(backend, name, dtype):
    Call(backend, 2, 2, 128, 256, dtype, (name, name)).check()


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_every_format(one_backend, name):
    check_format(one_backend, name, F16)


@pytest.mark.slow
@each_half
@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_every_format_on_every_arch(backend, name, dtype):
    check_format(backend, name, dtype)


@pytest.mark.parametrize(
    ("tokens", "streams", "width", "rank", "formats"),
    [
        (1, 1, 16, 8, ("dense", "dense")),
        (8, 4, 48, 24, ("int4 64", "int4 24")),
        (9, 3, 160, 160, ("q5_1", "q8_0")),
        (5, 6, 32, 96, ("dense", "mxfp4")),
        (32, 2, 16, 136, ("int4 32", "dense")),
        (2, 16, 16, 8, ("dense", "dense")),
        (3, 1, 2704, 8, ("dense", "dense")),
    ],
    ids=["least", "streams within a step", "short steps", "six streams", "four tiles", "most streams", "many steps"],
)
def test_edges_within_guards(backend, guard, guarded_results, tokens, streams, width, rank, formats):
    call = Call(backend, tokens, streams, width, rank, F16, formats)
    call.x, call.branch, call.inject = (guard(each, pad=8) for each in (call.x, call.branch, call.inject))
    call.logits, call.norm_weight = guard(call.logits, pad=1, offset=1), guard(call.norm_weight)
    call.down, call.up = ((code, guard(w, pad=0 if code else 8), m) for code, w, m in (call.down, call.up))
    call.check()


@pytest.mark.slow
@each_half
@pytest.mark.parametrize("formats", [("dense", "dense"), ("int4 128", "int4 64"), ("q8_0", "q8_0")], ids=lambda f: f[0])
def test_flash_nexts_sizes(backend, dtype, formats):
    Call(backend, 9, 4, 2560, 320, dtype, formats).check()


@pytest.mark.parametrize("absent", ["x", "branch", "logits", "inject", "a weight for each stream"])
def test_what_may_be_absent(one_backend, absent):
    call = Call(one_backend, 9, 3, 48, 16)
    call.eps = 1e-6
    if absent in ("x", "branch"):
        call.logits = None
    if absent in vars(call):
        setattr(call, absent, None)
    else:
        call.norm_weight, call.offset = call.norm_weight[:48] + 2 * call.unit, -2 * call.unit
    if absent == "inject":
        call.eps = 0.0
    call.check(are_logits_exact=absent == "inject")


@pytest.mark.parametrize(("dtype", "size"), [(F16, 3e4), (F16, 1e-6), (BF16, 1e15), (BF16, 1e-15)], ids=str)
@pytest.mark.parametrize("name", ["dense", "int4 32"])
def test_x_overflows_before_its_norm_is_applied(backend, dtype, size, name):
    """`up` is made small, so that the gates still vary under a weight of about 50."""
    call = Call(backend, 2, 2, 32, 32, dtype, (name, "dense"))
    call.x, call.branch, call.logits = call.expected()[0].sign() * size, None, None
    call.norm_weight, call.unit = call.norm_weight.sign() * 48, 16
    call.up = 0, call.up[1] * 2**-12, call.up[2]
    call.up_values = call.up[1].double()
    call.check(are_logits_exact=False)


def test_a_stream_whose_squares_overflow_gives_what_transformers_does(backend):
    """In fp32 its rstd is zero. The other stream must not notice."""
    call = Call(backend, 2, 2, 32, 32, BF16)
    call.x, call.branch, call.logits = call.expected()[0], None, None
    call.norm_weight[:32] = 50
    call.x[0, :32] *= 1e30
    call.x[1, :32] = call.x[1, :32].sign() * 3e38
    expected = HYPER_CONNECTION.reference(*call.arguments())
    assert all(each.isfinite().all() for each in expected)
    assert verify.worst_row_error(call.run(), expected) <= verify.tolerance(BF16)


@each_half
def test_a_large_x_does_not_hide_a_small_one(backend, dtype):
    call = Call(backend, 1, 1, 256, 8, dtype)
    call.x, call.branch, call.logits = call.expected()[0].sign(), None, None
    call.x[:, :128] *= 2**14
    call.x[:, 128:] *= 2**-10
    call.norm_weight.fill_(2**12)
    call.inject[:, :128] = 0
    call.inject[:, 128:] = call.x[:, 128:].sign() * 256
    assert verify.worst_row_error([call.run()[2]], [call.expected()[2]]) <= torch.finfo(dtype).eps


def test_a_token_has_the_same_bits_in_any_batch_and_a_nan_stays_in_its_own(backend):
    call = Call(backend, 11, 2, 32, 32, BF16, ("int4 32", "q8_0"))
    call.x = torch.randn_like(call.x)
    call.x[8, 5] = torch.nan
    together = call.run()
    assert together[1].isnan().any(1).tolist() == [token == 8 for token in range(11)]
    call.x, call.branch, call.logits = call.x[9:10], call.branch[9:10], call.logits[9:10]
    for alone, among_others in zip(call.run(), together, strict=True):
        assert_exact(alone, among_others[9:10])


def test_rows_over_4_gib_apart(one_backend):
    call = Call(one_backend, 2, 2, 16, 8)
    for name in ("x", "branch", "logits", "inject"):
        near = getattr(call, name)
        setattr(call, name, rows_far_apart(near))
        call.check()
        setattr(call, name, near)


def test_no_tokens(one_backend):
    results = HYPER_CONNECTION(*Call(one_backend, 0, 2, 16, 8).arguments())
    assert [each.shape for each in results] == [(0, 32), (0, 16), (0, 2)]


@needs_gpu
def test_1000_replays_give_equal_bits(one_backend):
    """The calls take turns in the same memory, so a stale share would be the other call's."""
    calls = [Call(one_backend, 8, 4, 2560, 320, BF16, ("int4 128", "int4 64")) for _ in range(2)]
    expected = [call.run()[1] for call in calls]
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call, mixed in zip(calls, expected, strict=True):
            differences += (call.run()[1] != mixed).sum()
    for _ in range(1000):
        graph.replay()
    assert differences.item() == 0


@pytest.mark.parametrize(
    ("sizes", "formats", "reason"),
    [
        ((33, 2, 16, 8), ("dense", "dense"), "33 tokens; expected at most 32"),
        ((1, 2, 24, 8), ("dense", "dense"), "24 elements; expected a multiple of 16"),
        ((1, 2, 16, 12), ("dense", "dense"), "k = 12"),
        ((1, 2, 16, 48), ("dense", "int4 16"), "covers 16 columns; expected at least 32"),
        ((1, 6, 16, 264), ("dense", "dense"), "6 streams and a rank of 264"),
    ],
)
def test_beyond_its_limits_the_raw_op_refuses_and_torch_computes(one_backend, sizes, formats, reason):
    call = Call(one_backend, *sizes, F16, formats)
    with refused(reason):
        PRIVATE.hyper_connection(*call.arguments())
    with vllm_rocm.trace() as calls:
        results = HYPER_CONNECTION(*call.arguments())
    assert calls[0].op == "torch" and reason in calls[0].reason
    assert verify.overall_error(results, call.expected()) <= verify.tolerance(F16)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda x: x[:, 1:], "x has shape"),
        ("x", lambda x: x.float(), "has dtype"),
        ("x", lambda x: None, "logits without x"),
        ("branch", lambda branch: branch[1:], "branch has shape"),
        ("branch", lambda branch: branch.bfloat16(), "branch has dtype"),
        ("logits", lambda logits: logits[:, 1:], "logits has shape"),
        ("norm_weight", lambda weight: weight[8:], "norm_weight has shape"),
        ("streams", lambda _: 0, "streams is 0"),
        ("eps", lambda _: -1.0, "epsilon is -1"),
        ("down", lambda tiles: tiles[1:], "down has shape"),
        ("down_rows", lambda _: 0, "down has 0 rows"),
        ("down_packing", lambda _: 255, "down came with packing 255"),
        ("inject", lambda inject: inject[1:], "inject has shape"),
        ("inject", lambda inject: inject.T.contiguous().T, "inject"),
        ("up", lambda up: up[:, 8:], "up has shape"),
        ("up_rows", lambda rows: rows - 16, "and up 48"),
    ],
)
def test_bad_arguments_are_refused(one_backend, name, spoil, message):
    call = Call(one_backend, 2, 2, 32, 32, F16, ("int4 32", "dense"))
    arguments = dict(zip(HYPER_CONNECTION.argument_names, call.arguments(), strict=True))
    with refused(f"^hyper_connection: .*{message}"):
        PRIVATE.hyper_connection(*(arguments | {name: spoil(arguments[name])}).values())
    call.check()
