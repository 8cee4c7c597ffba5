"""What must hold for every op on every arch. An op's definition supplies the cases, so a new op is covered at once."""

import itertools

import pytest
import torch

import vllm_rocm
from tests.support import before_unmapped_page, each_half, each_op, launching, needs_simulator
from vllm_rocm._ops.core import verify
from vllm_rocm._runtime import cards


def shape_of(launch):
    return launch.kernel, launch.blocks, launch.splits, launch.threads, launch.lds_bytes


@each_op
@each_half
def test_samples_match_the_reference_and_launch_as_planned(backend, guarded_results, op, dtype):
    if dtype not in op.dtypes:
        pytest.skip("the op has no kernel in this dtype")
    samples = list(op.samples(dtype))
    assert samples
    for sample in samples:
        with vllm_rocm.trace() as calls, launching() as launches:
            assert verify.error_of(op, sample, backend.device) <= verify.tolerance(dtype)
        # `vllm-rocm explain` asks the same of meta tensors.
        card = cards.card_of(backend.full((1,), 0, dtype))
        on_meta = verify.copied_to(sample, "meta")
        decision = op.decide(card, *on_meta)
        assert calls == [decision.route]
        made = list(map(shape_of, launches))
        without_repeats = [shape for shape, _ in itertools.groupby(made)]
        assert list(map(shape_of, op.planned_launches(card, decision, *on_meta))) in (made, without_repeats)


@each_op
def test_nothing_outside_the_arguments_is_touched_and_inputs_stay_as_they_were(one_backend, guard, op):
    for sample in op.samples(op.dtypes[0]):
        sample = verify.copied_to(sample, one_backend.device)
        for place in (before_unmapped_page, lambda tensor: guard(tensor) if tensor.dim() else tensor.clone()):
            arguments = [place(a) if isinstance(a, torch.Tensor) else a for a in sample]
            with launching():
                op(*arguments)
            for position, (now, before) in enumerate(zip(arguments, sample, strict=True)):
                if isinstance(now, torch.Tensor) and position not in op.output_positions:
                    assert torch.equal(now.double(), before.double())


@needs_simulator
@each_op
def test_the_order_of_waves_changes_no_bit(op):
    for sample in op.samples(torch.bfloat16):
        results = []
        for reverse in (False, True):
            with vllm_rocm.simulate("gfx1100", reverse_waves=reverse), launching():
                results.append([output.float() for output in verify.outputs_of(op, op, sample)])
        torch.testing.assert_close(*results, rtol=0, atol=0)
