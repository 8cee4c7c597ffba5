"""A counter outlives a launch: every op that takes counters must give equal bits however often it has run."""

import pytest
import torch

from tests.generation import fused, pair, prompt, workspace_of
from tests.paged import Batch
from tests.support import launching, needs_gpu
from vllm_rocm._ops import OPS
from vllm_rocm._ops.attention.merging import MERGING_ATTENTION
from vllm_rocm._ops.core import verify
from vllm_rocm._ops.core.counters import LazyCounters, new_counters

each_counting_op = pytest.mark.parametrize(
    "op", [op for op in OPS if "counters" in op.argument_names], ids=lambda op: op.name
)


def sharing(op, sample, counters):
    named = zip(op.argument_names, verify.copied_to(sample, counters.device), strict=True)
    return [counters if name == "counters" else argument for name, argument in named]


def bits_of(op, arguments):
    """What the op gives, as one tensor. It writes to copies of all but its counters."""
    written = [position for position in op.output_positions if op.argument_names[position] != "counters"]
    arguments = [each.clone() if position in written else each for position, each in enumerate(arguments)]
    result = op(*arguments)
    outputs = *(result if isinstance(result, tuple) else [result]), *(arguments[position] for position in written)
    return torch.cat([each.flatten().view(torch.uint8) for each in outputs if each is not None])


@each_counting_op
def test_calls_that_share_counters_leave_them_zero(one_backend, op):
    counters = new_counters(one_backend.device)
    calls = [sharing(op, sample, counters) for sample in op.samples(torch.bfloat16)]
    with launching():
        first, second = ([bits_of(op, call) for call in calls] for _ in range(2))
    assert all(map(torch.equal, first, second)) and not counters.any()


def assert_replays(op, calls, counters):
    """The calls take turns in the same memory, so a stale partial result would be another call's."""
    expected = [bits_of(op, call) for call in calls]
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), launching() as launches:
        for call, bits in zip(calls, expected, strict=True):
            differences += (bits_of(op, call) != bits).sum()
    for _ in range(1000):
        graph.replay()
    assert differences.item() == 0 and not counters.any()
    return launches


@needs_gpu
@each_counting_op
def test_1000_replays_give_equal_bits(op):
    counters = new_counters("cuda")
    calls = [sharing(op, sample, counters) for _ in range(2) for sample in op.samples(torch.bfloat16)]
    assert_replays(op, calls, counters)


@needs_gpu
def test_1000_replays_of_splits_that_fill_the_card(one_backend):
    counters = new_counters("cuda")
    calls = []
    for _ in range(2):
        batch = Batch(one_backend, [(1, keys) for keys in (512, 500, 300, 90)], (32, 8), 128)
        options = 128**-0.5, True, 0, 0.0, None, None, None
        calls.append((torch.zeros_like(batch.q), *batch.tensors(), *options, counters))
    launches = assert_replays(MERGING_ATTENTION, calls, counters)
    assert len(launches) == 2 and launches[0].splits > 1


@needs_gpu
def test_a_layer_makes_no_counters_during_a_capture():
    lazy = LazyCounters()
    flag = torch.zeros(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        flag += 1
        during = lazy.on(flag.device)
    after = lazy.on(flag.device)
    assert len(during) == 0 and len(after) > 0 and not after.any() and lazy.on(flag.device) is after


def test_counts_that_an_interrupted_call_left_do_not_reach_the_next(one_backend):
    model, _ = pair("Llama", one_backend.device)
    ids = prompt(one_backend.device, length=70)
    with launching("decode_attention") as launches:
        expected = fused(model, ids, 3)
    assert any(launch.kernel.startswith("decode_attention") and launch.splits > 1 for launch in launches)
    assert "merge_attention" not in {launch.kernel for launch in launches}
    counters = workspace_of(model).counters.fill_(1)
    assert torch.equal(torch.stack(fused(model, ids, 3).logits), torch.stack(expected.logits))
    assert workspace_of(model).counters is counters and not counters.any()
