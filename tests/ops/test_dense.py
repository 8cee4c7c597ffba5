import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import vllm_rocm
from tests.kernels.gemm.dense_ops import DENSE_OPS
from tests.support import HALVES, assert_sums, launching, product
from vllm_rocm import linear, select_kernel, trace
from vllm_rocm._runtime import library

F16, BF16 = HALVES
TOKENS = (1, 2, 3, 4, 5, 6, 8, 9, 16, 24, 32, 64, 128)
GRID = list(
    itertools.product(
        TOKENS, (1, 4, 8, 16, 128, 4096), (64, 2048, 4096, 4104, 6144, 8192), HALVES, (0, 64), (False, True)
    )
)
BY_NAME = {op.name: op for op in DENSE_OPS}


def test_every_route_names_an_op_that_accepts_the_call(backend):
    # Each op checks and plans for real. Only the arithmetic is left out, for the next test.
    memory = {dtype: torch.empty(4096 * (8192 + 64), dtype=dtype, device=backend.device) for dtype in HALVES}
    for n, m, k, dtype, pad, has_bias in GRID:
        route = select_kernel(backend.arch.id, n, m, k, dtype, has_bias)
        assert route.reason and (route.op == "torch") == (n > 32)
        assert not (backend.is_gfx10 and route.op in ("LLMM1", "wvSplitK"))
        if route.op != "torch":
            x, w = (memory[dtype].as_strided((rows, k), (k + pad, 1)) for rows in (n, m))
            bias = memory[dtype][:m] if has_bias else None
            assert BY_NAME[route.op].takes(backend, dtype, n, m, k, has_bias)
            with library.launches(run=False) as direct:
                BY_NAME[route.op](x, w, bias)
            with trace() as calls, library.launches(run=False) as dispatched:
                linear(x, w, bias)
            assert calls == [route] and direct and direct == dispatched


def _check_values(backend, cases):
    for n, m, k, dtype, pad, has_bias in cases:
        x, w = (backend.ints(rows, k + pad, dtype=dtype, bound=1)[:, :k] for rows in (n, m))
        bias = backend.ints(m, dtype=dtype) if has_bias else None
        if n <= 32:
            with launching():
                assert_sums(linear(x, w, bias), product(x, w, bias))


def test_every_route_gives_the_right_values(backend):
    affordable = [case for case in GRID if case[1] * case[2] <= 2**18 * (2 if case[0] <= 8 else 1)]
    _check_values(backend, GRID if backend.device == "cuda" else random.Random(backend.arch.id).sample(affordable, 120))


@pytest.mark.slow
def test_more_routes_give_the_right_values(backend):
    _check_values(backend, [case for case in GRID if case[1] < 4096 or (case[2] == 4104 and case[4] and case[5])])


@pytest.mark.parametrize(
    "arch", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "sm_90", "GFX942:sramecc+:xnack-"]
)
def test_the_fixed_routes(arch):
    for dtype, n, m in itertools.product(HALVES, range(1, 6), (1, 9, 4096)):
        assert select_kernel(arch, n, m, 4096, dtype, bias=True).op == "wvSplitK"
    assert {select_kernel(arch, 1, m, 8192, dtype).op for m in (4, 8) for dtype in HALVES} == {"LLMM1"}
    assert select_kernel(arch, 32, 4096, 4096, BF16).op == "wvSplitKrc"


@pytest.mark.parametrize("arch", ["gfx1030", "gfx1031"])
def test_the_fixed_routes_of_gfx10(arch):
    assert {select_kernel(arch, n, 5, 8, F16, bias=True).op for n in range(1, 9)} == {"gemv_f16_rdna2"}
    assert {select_kernel(arch, n, 8, 64, F16).op for n in range(9, 33)} == {"rdna_gemm_smallm"}
    assert select_kernel(arch, 1, 4096, 4096, BF16).op == "skinny_gemm"


def test_select_kernel_on_other_input():
    assert "float32" in select_kernel("gfx942", 1, 64, 64, torch.float32).reason
    assert "multiple of 8" in select_kernel("gfx942", 1, 64, 12, F16).reason
    assert select_kernel("gfx1010", 1, 64, 64, F16) == vllm_rocm.Route("torch", "vllm_rocm has no kernels for gfx1010")
    with pytest.raises(ValueError, match="unknown arch 'mi300'"):
        select_kernel("mi300", 1, 64, 64, F16)
    with pytest.raises(ValueError, match="negative"):
        select_kernel("gfx942", -1, 64, 64, F16)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0],
        lambda x: x,
        lambda x: x[:, -1:],
        lambda x: x[:, :2],
        lambda x: x.transpose(0, 1),
        lambda x: x[:1, :1].expand(2, 3, 64),
        lambda x: x.repeat(1, 1, 2)[..., ::2],
        lambda x: x.flatten()[1:65],
    ],
)
def test_any_layout_of_x_reaches_a_kernel(one_backend, view):
    x = view(one_backend.ints(2, 3, 64, dtype=F16))
    w = one_backend.ints(24, 64, dtype=F16)
    with launching():
        assert_sums(linear(x, w), product(x, w))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x, w: (x.float(), w.float()), "float32"),
        (lambda x, w: (x[:0], w), "empty"),
        (lambda x, w: (x[:, :0], w[:, :0]), "empty"),
        (lambda x, w: (x, w[0]), "not a matrix"),
        (lambda x, w: (x.repeat(20, 1), w), "above 32"),
        (lambda x, w: (x, w.T.contiguous().T), "rows are not adjacent"),
        (lambda x, w: (x, w.flatten()[1:65].view(1, 64)), "16-byte boundary"),
        (lambda x, w: (x, w, x[:, :1]), "bias"),
        (lambda x, w: (x, w.requires_grad_()), "gradient"),
        (lambda x, w: (x.to("meta"), w.to("meta")), "meta"),
        (lambda x, w: (x.float().to_sparse(), w.float()), "sparse"),
    ],
)
def test_no_fallback_is_silent(one_backend, change, reason):
    arguments = change(one_backend.ints(2, 64, dtype=F16), one_backend.ints(24, 64, dtype=F16))
    with trace() as calls:
        y = linear(*arguments)
    assert [call.op for call in calls] == ["torch"] and reason in calls[0].reason
    torch.testing.assert_close(y, F.linear(*arguments))
    assert y.requires_grad == (reason == "gradient")


def test_autocast_and_vmap(one_backend):
    x = one_backend.ints(2, 64, dtype=F16)
    w = one_backend.ints(24, 64, dtype=F16)
    with torch.autocast(one_backend.device, BF16):
        assert linear(x, w).dtype == BF16
        with launching():
            linear(x.bfloat16(), w.bfloat16())
    assert_sums(torch.vmap(linear, (0, None))(x, w), product(x, w))


@pytest.mark.parametrize("order", [(64, 1, 3), (1, 64, 3)], ids=str)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_torch_compile_does_not_freeze_the_route(one_backend, order, compiler):
    torch.compiler.reset()
    w = one_backend.ints(24, 64, dtype=F16)
    compiled = torch.compile(linear, fullgraph=True, dynamic=True, backend=compiler)
    for n in order:
        x = one_backend.ints(n, 64, dtype=F16)
        with trace() as calls:
            assert_sums(compiled(x, w), product(x, w))
        assert calls == [select_kernel(one_backend.arch.id, n, 24, 64, F16)]


def test_torch_compile_under_autocast_and_forward_mode(one_backend):
    x = one_backend.ints(1, 8, dtype=BF16)
    w = one_backend.ints(16, 8, dtype=torch.float32)
    torch.compiler.reset()
    with torch.autocast(one_backend.device, BF16):
        assert_sums(torch.compile(linear, backend="aot_eager", fullgraph=True)(x, w), product(x, w))
    tangent = torch.compile(lambda x: torch.func.jvp(lambda x: linear(x, w), (x,), (x,))[1], backend="aot_eager")
    assert_sums(tangent(x.float()), product(x, w))


@pytest.mark.filterwarnings("ignore")
def test_torch_jit_trace(one_backend):
    x = one_backend.ints(1, 8, dtype=F16)
    w = one_backend.ints(16, 8, dtype=F16)
    assert_sums(torch.jit.trace(linear, (x, w))(-x, w), product(-x, w))
