"""A weight's spec, and the specs that the ops' samples cover."""

import pytest
import torch

from vllm_rocm._ops import OPS
from vllm_rocm._weights.row_major import FORMATS
from vllm_rocm._weights.spec import WeightSpec, sample_specs


@pytest.mark.parametrize("k", [128, 384])
@pytest.mark.parametrize("spec", sample_specs(), ids=str)
def test_a_weight_gives_back_the_spec_that_made_it(spec, k):
    assert WeightSpec.of(spec.random(384, k, torch.float16)) == spec


@pytest.mark.parametrize("name", ["quantized_linear", "fused_linear", "moe"])
def test_the_samples_have_every_format(name):
    (op,) = (op for op in OPS if op.name == name)
    position = next(
        place for place, argument in enumerate(op.argument_names) if argument.endswith(("packing", "packing0"))
    )
    assert {sample[position] & 255 for sample in op.samples(torch.float16)} >= set(FORMATS)
