"""`causal_conv1d` against transformers' own update."""

import inspect
import itertools

import pytest
import torch
from transformers.models.qwen3_next import modeling_qwen3_next

import vllm_rocm
from tests.support import assert_exact, each_half, launching, needs_simulator, refused
from vllm_rocm._ops.deltanet.sequences import packed

UPDATE = inspect.unwrap(modeling_qwen3_next.causal_conv1d_update)


def assert_batch(x, weight, state, lengths, slots):
    expected_state = state.float()
    with launching("causal_conv"):
        out = vllm_rocm.causal_conv1d(x, weight, state, *packed(lengths, slots, x.device))
    exact = torch.zeros_like(x, dtype=torch.float32)
    for (first, end), slot in zip(itertools.pairwise([0, *itertools.accumulate(lengths)]), slots, strict=True):
        if first < end and 0 <= slot < len(state):
            inputs = x[first:end].T[None].float()
            exact[first:end] = UPDATE(inputs, expected_state[slot, None], weight.float(), None, "silu")[0].T
    torch.testing.assert_close(out.float(), exact, rtol=torch.finfo(x.dtype).eps, atol=1e-7)
    assert_exact(state, expected_state)


@each_half
@pytest.mark.parametrize("layout", ["transformers", "vLLM"])
@pytest.mark.differs_by_wave
def test_every_kernel_on_a_batch_that_mixes_prefill_and_decode(backend, guard, guarded_results, dtype, layout):
    lengths = [1, 17, 0, 2, 50, 3, 16, 20, 4, 1]
    x = guard(backend.ints(sum(lengths) + 19, 260, dtype=dtype), pad=2)
    shape = (9, 260, 4) if layout == "transformers" else (9, 3, 260)
    state = guard(backend.ints(*shape, dtype=dtype), pad=1)
    state = state if layout == "transformers" else state.mT
    assert_batch(x, guard(backend.ints(260, 4, dtype=dtype) / 4), state, lengths, [4, 0, 1, 8, 2, 6, 3, -1, 7, 9])


@pytest.mark.parametrize(("taps", "history"), [(1, 1), (2, 1), (2, 4), (3, 2)])
def test_fewer_taps(one_backend, guard, taps, history):
    shapes = (21, 6), (6, taps), (3, 6, history)
    assert_batch(*(guard(one_backend.ints(*shape, dtype=torch.float16)) for shape in shapes), [1, 18, 2], [2, 0, 1])


def test_an_input_beyond_the_taps_adds_no_nan(one_backend):
    x, weight, state = (one_backend.full(shape, 1, torch.float16) for shape in ((1, 2), (2, 2), (1, 2, 4)))
    state[..., :3] = torch.nan
    assert vllm_rocm.causal_conv1d(x, weight, state, *packed([1], [0], x.device)).isfinite().all()


@needs_simulator
def test_counts_that_make_no_sense_touch_nothing_outside(one_backend, guard, guarded_results):
    tensors = [guard(one_backend.ints(*shape, dtype=torch.float16)) for shape in ((70, 6), (6, 4), (3, 6, 3))]
    for starts in ([-5, 2**31 - 1, 3, 60], [70, 0, 69, 1]):
        vllm_rocm.causal_conv1d(*tensors, torch.tensor(starts).int(), torch.tensor([0, 2, 1]).int())


def test_what_no_kernel_takes_goes_to_torch_and_bad_shapes_are_refused(one_backend):
    x, weight, state = (one_backend.ints(*shape, dtype=torch.float16) for shape in ((4, 7), (7, 1, 6), (1, 7, 5)))
    sequences = packed([4], [0], x.device)
    exact = UPDATE(x.T[None].float(), state.float(), weight[:, 0].float(), None, "silu")[0].T
    with vllm_rocm.trace() as calls:
        torch.testing.assert_close(vllm_rocm.causal_conv1d(x, weight, state, *sequences), exact.half())
    assert calls[0].op == "torch" and "6 taps" in calls[0].reason
    with refused(r"state has shape \[1, 7, 4\]; expected \[slots, 7, 5 or more\]", ValueError):
        vllm_rocm.causal_conv1d(x, weight, state[..., :4], *sequences)
    with refused(r"weight has shape \[6, 6\]; expected \[7, 6\]", ValueError):
        vllm_rocm.causal_conv1d(x, weight[:6], state, *sequences)
