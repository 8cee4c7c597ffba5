import pytest
import torch

import vllm_rocm
from tests.support import OPS, assert_exact, before_unmapped_page, demanded, launching, refused, rows_far_apart
from vllm_rocm import _plan
from vllm_rocm._runtime import library

F16 = torch.float16
BF16 = torch.bfloat16
F32 = torch.float32
MODES = ("plain", "add", "gated")
TYPES = [(F16, F16), (F16, F32), (BF16, BF16), (BF16, F32), (F32, F32)]


def planned(backend, mode, *dtypes_and_sizes):
    problem = _plan.NormProblem(getattr(_plan.NormMode, mode.upper()), *dtypes_and_sizes)
    return _plan.norm_launches(backend.arch, problem)[0]


def exact_norm(x, weight=None, eps=1e-6, offset=0.0):
    rstd = torch.rsqrt(x.double().square().mean(-1, keepdim=True) + eps)
    return x.double() * rstd * (1 if weight is None else weight.double() + offset), rstd.squeeze(-1)


def assert_rounded_once(got, exact):
    info = torch.finfo(got.dtype)
    bound = 2e-6 if got.dtype == F32 else 0.51 * info.eps
    assert ((got.double() - exact).abs() <= bound * exact.abs().clamp(min=info.smallest_normal)).all()


def run_raw(mode, x, other, weight, out):
    """Checks one raw op against fp64."""
    if mode == "plain":
        exact = exact_norm(x, weight)[0]
        OPS.rms_norm(out, x, weight, 1e-6)
    elif mode == "gated":
        exact = exact_norm(x, weight)[0] * torch.nn.functional.silu(other.double())
        OPS.gated_rms_norm(out, x, other, weight, 1e-6, 0)
    else:
        summed = (x.double() + other.double()).to(x.dtype)
        out = x
        exact = exact_norm(summed, weight)[0]
        OPS.fused_add_rms_norm(x, other, weight, 1e-6)
        assert_exact(other, summed)
    assert_rounded_once(out, exact)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.differs_by_wave
def test_every_plan_with_tensors_ending_at_an_unmapped_page(backend, mode):
    widths = sorted(
        {w + d for w in (*(2**p for p in range(3, 16)), *range(128, 16385, 128)) for d in (-8, -1, 0, 8)} | {1, 2, 3}
    )
    ran = set()
    for dtype, weight_dtype in TYPES:
        plans = {}
        for width in filter(None, widths):
            plan = planned(backend, mode, dtype, weight_dtype, 3, width)
            plans.setdefault((plan.kernel, plan.detail), (plan, width))
        for plan, width in plans.values():
            x, other, out = (before_unmapped_page(backend.randn(3, width, dtype=dtype)) for _ in range(3))
            with launching() as launches:
                run_raw(mode, x, other, before_unmapped_page(backend.randn(width, dtype=weight_dtype)), out)
            assert [(launch.kernel, launch.threads) for launch in launches] == [(plan.kernel, plan.threads)]
            ran.add(plan.kernel)
    assert ran == {kernel for kernel in demanded(backend.arch, "norm_") if f", {mode}," in kernel}


@pytest.mark.parametrize(
    ("rows", "width"), [*((16384, w) for w in (128, 512, 1536, 2048, 4096)), (32768, 128), (32768, 8192)]
)
@pytest.mark.differs_by_wave
def test_rounded_once_at_the_benchmark_shapes(backend, rows, width):
    plan = planned(backend, "plain", BF16, BF16, rows, width)
    x = backend.randn(rows if backend.device == "cuda" else 70, width, dtype=BF16)
    weight = backend.randn(width, dtype=BF16)
    with launching(plan.kernel) as launches:
        y, rstd = vllm_rocm.rms_norm(x, weight, return_rstd=True)
    assert launches[0].threads == plan.threads
    exact, exact_rstd = exact_norm(x, weight)
    assert_rounded_once(y, exact)
    torch.testing.assert_close(rstd.double(), exact_rstd, rtol=1e-5, atol=0)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.differs_by_wave
def test_gate_over_its_whole_range(backend, dtype, activation):
    gate = torch.linspace(-95, 95, 2048, device=backend.device).to(dtype).view(4, 512)
    x = backend.randn(4, 512, dtype=dtype)
    with launching():
        y = vllm_rocm.gated_rms_norm(x, gate, activation=activation)
    assert_rounded_once(y, exact_norm(x)[0] * getattr(torch.nn.functional, activation)(gate.double()))


@pytest.mark.parametrize("shape", [(8192, 128), (8193, 128), (16384, 512)], ids=str)
@pytest.mark.differs_by_wave
def test_block_larger_than_the_launch_bound(backend, shape):
    if library.TARGET == "hip-host":  # The emulator checks the same bound, on a launch that it can afford.
        shape = (shape[0] // 32 + shape[0] % 2, shape[1])
    with launching():
        assert (vllm_rocm.rms_norm(backend.full(shape, 2, BF16)) == 1).all()


@pytest.mark.parametrize("width", [1, 7, 9, 769, 2880, 8193])
@pytest.mark.differs_by_wave
def test_an_odd_width_does_not_spill_into_the_next_row(backend, guard, width):
    signs = torch.tensor([1, -1, 1, -1, 1, -1, 1], device=backend.device)[:, None]
    x = guard((signs * torch.arange(1, 8, device=backend.device)[:, None]).to(F16).expand(7, width))
    out = guard(torch.zeros_like(x))
    OPS.rms_norm(out, x, guard(backend.full((width,), 1, F16)), 1e-6)
    assert_exact(out, signs.expand(7, width))


@pytest.mark.parametrize("width", [64, 3584])
@pytest.mark.parametrize("moved", range(4))
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.differs_by_wave
def test_misaligned_start(backend, guard, mode, moved, width):
    tensors = [
        backend.full((2, width), 2, F16),
        backend.full((2, width), 2, F16),
        backend.full((width,), 3, F16),
        backend.full((2, width), 0, F16),
    ]
    run_raw(mode, *(guard(tensor, offset=int(i == moved)) for i, tensor in enumerate(tensors)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((3, 2, 128), (512, 128, 1)),
        ((3, 2, 128), (128, 1024, 1)),
        ((2, 3, 5, 24), (40, 1024, 96, 1)),
        ((2, 1, 5, 24), (200, 7, 24, 1)),
    ],
    ids=str,
)
@pytest.mark.differs_by_wave
def test_strided_heads(backend, guard, mode, shape, strides):
    x = guard(backend.randn(*shape, dtype=BF16), strides=strides)
    other = guard(backend.randn(*shape, dtype=BF16), pad=8)
    with launching("norm_in_registers"):
        run_raw(mode, x, other, guard(backend.randn(shape[-1], dtype=BF16)), guard(backend.full(shape, 0, BF16)))


@pytest.mark.differs_by_wave
def test_transposed_rows(backend):
    x = backend.full((8, 2), 2, BF16).T
    with launching():
        assert (vllm_rocm.rms_norm(x) == 1).all()
    with refused("rms_norm: input has strides"):
        OPS.rms_norm(x.contiguous(), x, backend.full((8,), 1, BF16), 1e-6)


@pytest.mark.parametrize("width", [64, 65])
@pytest.mark.differs_by_wave
def test_squares_in_fp16(backend, width):
    x = torch.tensor([[300], [60000], [0]], device=backend.device, dtype=F16).repeat(1, width)
    with launching():
        assert vllm_rocm.rms_norm(x).tolist() == [[1] * width, [1] * width, [0] * width]


@pytest.mark.differs_by_wave
def test_rounding_order(backend):
    x = torch.tensor([[1, 5] * 32], device=backend.device, dtype=BF16)
    with launching():
        assert vllm_rocm.rms_norm(x, backend.full((64,), 3, BF16))[0, 1] == 4.15625


@pytest.mark.differs_by_wave
def test_one_plus_w_is_not_formed_in_bf16(backend):
    x = torch.tensor([[1, 2] * 32], device=backend.device, dtype=BF16)
    with launching():
        y = vllm_rocm.rms_norm(x, backend.full((64,), 15.8125, BF16), weight_offset=1)
    assert y[0, :2].tolist() == [10.625, 21.25]


@pytest.mark.differs_by_wave
def test_weight_dtype_and_rank_are_not_assumed(backend):
    x = backend.full((2, 8), 2, BF16)
    for dtype in (F32, F16):
        with launching():
            assert_exact(vllm_rocm.rms_norm(x, backend.full((8,), 3, dtype)), backend.full((2, 8), 3, BF16))
    per_row = torch.tensor([[3] * 8, [5] * 8], device=backend.device, dtype=BF16)
    assert_exact(vllm_rocm.rms_norm(x, per_row), per_row)
    with refused(r"weight has shape \[2, 8\]; expected \[8\]"):
        OPS.rms_norm(torch.empty_like(x), x, per_row, 1e-6)


def test_the_statistic_is_stored_for_the_right_row(backend):
    width = 4 * backend.arch.wave + 1  # The narrowest row that needs a barrier.
    blocks = planned(backend, "plain", F32, F32, 2**30, width).blocks
    x = torch.arange(1, blocks + 38, device=backend.device, dtype=F32)[:, None].expand(-1, width)
    x = x.contiguous()
    with launching() as launches:
        y, rstd = vllm_rocm.rms_norm(x, return_rstd=True)
    assert launches[0].blocks < len(x) and launches[0].lds_bytes
    torch.testing.assert_close(rstd, 1 / x[:, 0], rtol=1e-5, atol=0)
    torch.testing.assert_close(y, torch.ones_like(y), rtol=1e-5, atol=0)


@pytest.mark.parametrize("width", [128, 769, 4096])
@pytest.mark.differs_by_wave
def test_a_row_does_not_depend_on_its_batch(backend, width):
    row = backend.randn(1, width, dtype=F32)
    alone = vllm_rocm.rms_norm(row)
    for rows in (300, 16384) if backend.device == "cuda" or (width == 128 and library.TARGET == "sim") else (300,):
        batch = backend.randn(rows, width, dtype=F32)
        batch[rows - 7] = row
        with launching():
            assert torch.equal(vllm_rocm.rms_norm(batch)[rows - 7], alone[0])


@pytest.mark.differs_by_wave
def test_32_bit_offset(backend):
    x, other, out = (rows_far_apart(backend.randn(2, 64, dtype=F16)) for _ in range(3))
    run_raw("gated", x, other, backend.randn(64, dtype=F16), out)
