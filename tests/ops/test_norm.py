"""The norms' Python functions, and what the raw ops refuse."""

import math

import pytest
import torch

import vllm_rocm
from tests.kernels.norm.test_norms import assert_rounded_once, exact_norm
from tests.support import OPS, assert_exact, launching, refused

F16 = torch.float16
BF16 = torch.bfloat16


@pytest.mark.parametrize("shape", [(24,), (3, 24), (2, 3, 2, 2, 24), (0, 24), (2, 0, 24)], ids=str)
def test_any_rank(one_backend, shape):
    x, other, weight = (one_backend.randn(*s, dtype=BF16) for s in (shape, shape, (24,)))
    summed = x + other
    with vllm_rocm.trace() as calls:
        y, rstd = vllm_rocm.rms_norm(x, weight, 1e-5, weight_offset=1, return_rstd=True)
        gated = vllm_rocm.gated_rms_norm(x, other, weight, activation="sigmoid")
        exact = exact_norm(x, weight, 1e-5, 1)[0]
        exact_gated = exact_norm(x, weight)[0] * other.double().sigmoid()
        first, second = vllm_rocm.fused_add_rms_norm(x, other, weight, weight_offset=1)
    assert [call.op for call in calls] == ["rms_norm", "gated_rms_norm", "fused_add_rms_norm"]
    assert (y.shape, rstd.shape, rstd.dtype) == (shape, shape[:-1], torch.float32)
    assert first is x and second is other
    assert_rounded_once(y, exact)
    assert_rounded_once(gated, exact_gated)
    assert_exact(other, summed)
    assert_rounded_once(x, exact_norm(summed, weight, offset=1)[0])


def test_fused_add_on_transposed_tensors(one_backend):
    x, residual = one_backend.randn(2, 24, 3, dtype=F16).transpose(1, 2)
    summed = x + residual
    with launching():
        vllm_rocm.fused_add_rms_norm(x, residual)
    assert_exact(residual, summed)
    assert_rounded_once(x, exact_norm(summed)[0])


def test_fallbacks_are_traced_and_differentiable(one_backend):
    x = one_backend.randn(3, 8, dtype=torch.float32).requires_grad_()
    with vllm_rocm.trace() as calls:
        y = vllm_rocm.rms_norm(x)
        wide = vllm_rocm.rms_norm(x.detach().double())
    assert [call.op for call in calls] == ["torch", "torch"] and "gradient" in calls[0].reason
    reference = torch.nn.functional.rms_norm(x, (8,), eps=1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(t[0, 0], x)[0] for t in (y, reference)))
    torch.testing.assert_close(wide, exact_norm(x.detach())[0])


@pytest.mark.parametrize("eps", [-1e-6, math.nan, math.inf])
def test_bad_epsilon(one_backend, eps):
    x = one_backend.randn(2, 8, dtype=F16)
    with refused("rms_norm: eps is", ValueError):
        vllm_rocm.rms_norm(x, eps=eps)
    with refused("rms_norm: epsilon is"):
        OPS.rms_norm(x.clone(), x, x[0].clone(), eps)


def test_bad_arguments_of_the_python_functions(one_backend):
    x = one_backend.randn(2, 8, dtype=F16)
    for call, message in [
        (lambda: vllm_rocm.rms_norm(x, x[0, :7]), r"weight has shape \[7\]; expected \[8\]"),
        (lambda: vllm_rocm.rms_norm(x, x[0].to("meta")), "weight is on device meta"),
        (lambda: vllm_rocm.rms_norm(x.int()), "x is int32"),
        (lambda: vllm_rocm.gated_rms_norm(x, x[:, :4]), "gate has shape"),
        (lambda: vllm_rocm.gated_rms_norm(x, x, activation="gelu"), "activation is 'gelu'"),
        (lambda: vllm_rocm.fused_add_rms_norm(x, x[:1]), "residual is float16"),
    ]:
        with refused(message, ValueError):
            call()


def test_a_refused_in_place_op_has_changed_nothing(one_backend):
    buffer = one_backend.randn(6, 16, dtype=F16)
    weight = one_backend.randn(16, dtype=F16)
    before = buffer.clone()
    a = buffer[:2]
    b = buffer[2:4]
    for call, message in [
        (lambda: OPS.fused_add_rms_norm(a, b, weight[:8], 1e-6), "weight has shape"),
        (lambda: OPS.fused_add_rms_norm(a, b, weight.bfloat16(), 1e-6), "weight has dtype bfloat16"),
        (lambda: OPS.fused_add_rms_norm(a, b.float(), weight, 1e-6), "residual has dtype float32"),
        (lambda: OPS.fused_add_rms_norm(a, a, weight, 1e-6), "residual overlaps input"),
        (lambda: OPS.fused_add_rms_norm(a, buffer[1:3], weight, 1e-6), "residual overlaps input"),
        (lambda: OPS.fused_add_rms_norm(a, b, b[1], 1e-6), "residual overlaps weight"),
        (lambda: OPS.fused_add_rms_norm(a, b[:1].expand(2, 16), weight, 1e-6), "residual has rows that overlap"),
        (lambda: OPS.rms_norm(buffer[1:3], a, weight, 1e-6), "out partly overlaps input"),
        (lambda: OPS.rms_norm(buffer[:3], a, weight, 1e-6), "out has shape"),
        (lambda: OPS.rms_norm(a[0], b[0], weight, 1e-6), "expected rank 2 to 4"),
        (lambda: OPS.gated_rms_norm(b, a, buffer[3:5], weight, 1e-6, 0), "out partly overlaps z"),
        (lambda: OPS.gated_rms_norm(b, a, a, weight, 1e-6, 2), "activation is 2"),
        (lambda: vllm_rocm.fused_add_rms_norm(a.T, buffer[1:3].T), "residual overlaps x"),
        (lambda: vllm_rocm.fused_add_rms_norm(a[0, :2].expand(16, 2).T, b), "x has elements that overlap"),
    ]:
        with refused(message):
            call()
        assert torch.equal(buffer, before)


def test_views_that_interleave_or_coincide_are_no_overlap(one_backend):
    buffer = one_backend.randn(8, 4, 16, dtype=F16)
    weight = one_backend.randn(16, dtype=F16)
    for out, x in [
        (buffer[:, :2], buffer[:, 2:]),
        (buffer[:2, 0], buffer.view(-1, 16)[1:5:3][:1].expand(2, 16)),
        (buffer, buffer),
    ]:
        exact = exact_norm(x, weight)[0]
        OPS.rms_norm(out, x, weight, 1e-6)
        assert_rounded_once(out, exact)


def test_opcheck(one_backend):
    x, other, out = (one_backend.randn(3, 16, dtype=BF16) for _ in range(3))
    weight = one_backend.randn(16, dtype=BF16)
    torch.library.opcheck(OPS.rms_norm.default, (out, x, weight, 1e-6))
    torch.library.opcheck(OPS.fused_add_rms_norm.default, (x, other, weight, 1e-6))
    torch.library.opcheck(OPS.gated_rms_norm.default, (out, x, other, weight, 1e-6, 1))


def test_under_torch_compile(one_backend):
    def block(x, residual, weight):
        x, residual = vllm_rocm.fused_add_rms_norm(x * 2, residual, weight)
        y, rstd = vllm_rocm.rms_norm(x, weight, return_rstd=True)
        return vllm_rocm.gated_rms_norm(y, residual), rstd

    x, residual, weight = (one_backend.randn(*shape, dtype=BF16) for shape in ((3, 16), (3, 16), (16,)))
    eager_residual = residual.clone()
    expected = block(x, eager_residual, weight)
    with vllm_rocm.trace() as calls:
        got = torch.compile(block, fullgraph=True, backend="aot_eager")(x, residual, weight)
    assert [call.op for call in calls] == ["fused_add_rms_norm", "rms_norm", "gated_rms_norm"]
    torch.testing.assert_close((got, residual), (expected, eager_residual), rtol=0, atol=0)


def test_autograd_notices_the_fused_op_and_its_refusals_change_nothing(one_backend):
    x, residual = one_backend.randn(2, 2, 8, dtype=F16).clone().unbind()
    x = x.clone()
    leaf = one_backend.randn(4, 8, dtype=F16).requires_grad_()
    loss = (leaf[:2] * x).sum()
    vllm_rocm.fused_add_rms_norm(x, residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for frozen in (leaf[:2], (leaf * 1).chunk(2)[0]):
        residual = one_backend.full((2, 8), 1, F16)
        with pytest.raises(RuntimeError, match="view"):
            vllm_rocm.fused_add_rms_norm(frozen, residual)
        assert (residual == 1).all()
