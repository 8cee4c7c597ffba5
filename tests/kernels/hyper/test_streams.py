"""The kernels that a prompt puts around a hyper-connection's products, and the n-gram layer's gate."""

import pytest
import torch

import vllm_rocm
from tests.support import (
    HALVES,
    PRIVATE,
    assert_exact,
    assert_sums,
    each_half,
    launching,
    product,
    refused,
    rows_far_apart,
)
from vllm_rocm._ops.core import verify
from vllm_rocm._ops.hyper.mix import MIX_STREAMS, STREAM_SILU
from vllm_rocm._ops.hyper.ngram_gate import NGRAM_GATE
from vllm_rocm._ops.hyper.streams import STREAM_NORM

F16, BF16 = HALVES
OPS = [STREAM_NORM, STREAM_SILU, MIX_STREAMS, NGRAM_GATE]
pytestmark = pytest.mark.differs_by_wave
each_own_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


def arguments_of(op, backend, tokens, streams, width, dtype=F16):
    x, other = (backend.randn(tokens, streams * width, dtype=dtype) for _ in range(2))
    branch, logits = (backend.randn(tokens, columns, dtype=dtype) for columns in (width, streams))
    weights = [backend.randn(streams * width, dtype=dtype) / 4 for _ in range(3)]
    return {
        STREAM_NORM: (x, branch, 4 * logits, weights[0], streams, 1e-6, 1.0),
        STREAM_SILU: (8 * branch, streams),
        MIX_STREAMS: (x, 4 * other, backend.randn(streams, streams * width, dtype=dtype), streams),
        NGRAM_GATE: (other, branch, x, *weights, 1e-6, 1.0),
    }[op]


def with_rows(arguments, change):
    return [change(each) if torch.is_tensor(each) and each.dim() == 2 else each for each in arguments]


def assert_as_reference(op, arguments):
    """The reference rounds where the kernel does, so they differ only where a value is close to a tie."""
    with launching(op.name) as launches:
        outputs = verify.outputs_of(op, op, arguments)
    assert len(launches) == 1
    for got, expected in zip(outputs, verify.outputs_of(op, op.reference, arguments), strict=True):
        assert got.dtype == expected.dtype and expected.isfinite().all()
        eps = torch.finfo(got.dtype).eps
        floor = expected.abs().amax(1, keepdim=True).float() * 2**-20 + 2**-24 * (got.dtype == F16)
        assert ((got.float() - expected).abs() <= 3 * eps * expected.abs().float() + floor).all()
        assert verify.overall_error([got], [expected]) <= eps / 2


@each_own_op
@each_half
@pytest.mark.parametrize(("tokens", "streams", "width"), [(1, 1, 8), (5, 3, 264), (1, 2, 8192)], ids=str)
def test_sizes_and_row_strides_within_guards(backend, guard, guarded_results, op, dtype, tokens, streams, width):
    assert_as_reference(
        op, with_rows(arguments_of(op, backend, tokens, streams, width, dtype), lambda t: guard(t, pad=8))
    )


@each_half
def test_exact_injections_and_norms(backend, dtype):
    """The injection's weights are 0, 1 and 2, and leave each stream a power of two with random signs."""
    signs = backend.randn(4, 3, 520, dtype=dtype).sign().add(0.5).sign()
    target = signs * backend.ints(4, 3, 1, dtype=dtype).exp2()
    branch, choices, weight = (backend.ints(*shape, dtype=dtype, bound=1) for shape in ((4, 520), (4, 3), (1560,)))
    x = (target - (choices[:, :, None] + 1) * branch[:, None]).flatten(1)
    with launching("stream_norm"):
        new, normed = STREAM_NORM(x, branch, 1000 * choices, weight, 3, 0.0, 3.0)
    assert_exact(new, target.flatten(1))
    assert_exact(normed, signs.flatten(1) * (weight + 3))


@pytest.mark.parametrize("op", [STREAM_NORM, NGRAM_GATE], ids=lambda op: op.name)
@pytest.mark.parametrize(("dtype", "size"), [(F16, 3e4), (BF16, 1e15), (BF16, 1e30), (BF16, 0.0)], ids=str)
def test_x_overflows_before_its_norm_is_applied(backend, op, dtype, size):
    arguments = list(arguments_of(op, backend, 2, 2, 64, dtype))
    for position in (0, 1) if op is STREAM_NORM else (0, 1, 2):
        arguments[position] = arguments[position].sign() * size / (1 + position % 2)
    arguments[3].fill_(49)
    assert_as_reference(op, arguments)


@each_half
@pytest.mark.parametrize("streams", [1, 4])
def test_exact_logits_beside_the_mix(backend, dtype, streams):
    normed, inject = (backend.ints(rows, streams * 520, dtype=dtype) for rows in (3, streams))
    with launching("mix_streams"):
        mixed, logits = MIX_STREAMS(normed, torch.zeros_like(normed), inject, streams)
    assert_sums(logits, product(normed, inject))
    assert_exact(mixed, normed.view(3, streams, -1).double().mean(1) / 2)


def test_saturated_gates_and_the_largest_values(backend):
    largest = torch.finfo(BF16).max
    normed = backend.full((1, 32), largest, BF16)
    gates = backend.randn(1, 8, dtype=BF16).sign().repeat(1, 4) * 1e30
    with launching("mix_streams"):
        assert_exact(MIX_STREAMS(normed, gates, None, 4)[0], largest * (gates[:, :8] > 0))
    with launching("stream_silu"):
        assert_exact(STREAM_SILU(gates, 4), gates.relu() / 4)


@each_own_op
def test_rows_over_4_gib_apart(one_backend, op):
    arguments = arguments_of(op, one_backend, 2, 2, 16)
    for far in (each for each in arguments if torch.is_tensor(each) and each.dim() == 2):
        assert_as_reference(op, [rows_far_apart(each) if each is far else each for each in arguments])


@each_own_op
def test_no_tokens_odd_layouts_and_what_torch_must_take(one_backend, op):
    results = op(*arguments_of(op, one_backend, 0, 2, 16))
    assert all(
        each.shape in ((0, 2), (0, 16), (0, 32)) for each in (results if isinstance(results, tuple) else [results])
    )
    assert_as_reference(op, with_rows(arguments_of(op, one_backend, 3, 2, 16), lambda rows: rows.T.contiguous().T))
    for width, dtype, reason in ((12, F16, "12 elements"), (8200, F16, "up to 8192"), (8, torch.float32, "float32")):
        arguments = arguments_of(op, one_backend, 1, 2, width, dtype)
        with refused(f"^{op.name}: .*{reason}"):
            getattr(PRIVATE, op.name)(*arguments)
        with vllm_rocm.trace() as calls:
            op(*arguments)
        assert calls[0].op == "torch" and reason in calls[0].reason


@pytest.mark.parametrize("op", [STREAM_NORM, MIX_STREAMS, NGRAM_GATE], ids=lambda op: op.name)
def test_each_tensor_of_another_shape_or_dtype_is_refused(one_backend, op):
    arguments = arguments_of(op, one_backend, 3, 2, 16)
    for bad in filter(torch.is_tensor, arguments):
        shorter, other_dtype = (
            [new if each is bad else each for each in arguments] for new in (bad[1:], bad.bfloat16())
        )
        for spoiled, message in ((shorter, "has shape"), (other_dtype, "has dtype")):
            with refused(f"^{op.name}: .*{message}"):
                getattr(PRIVATE, op.name)(*spoiled)
        with pytest.raises(ValueError, match=f"^{op.name}: .*has shape"):
            op(*verify.widened(shorter))
