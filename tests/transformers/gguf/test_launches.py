"""A layer whose tensors differ in type takes hardly more launches than one of a single type."""

import itertools

import pytest
import torch

import vllm_rocm
from tests.generation import TorchLaunches, fused, prompt
from tests.support import needs_simulator
from tests.transformers.gguf.cases import assert_same_values, source_model
from tests.transformers.gguf.converter import converted
from vllm_rocm._runtime import library
from vllm_rocm._transformers.layers.slots import quantized_weights
from vllm_rocm._weights.block.shared_launch import as_nvfp4

pytestmark = needs_simulator

LAYERS = 2
TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")


def launches_of_a_step(contents, path, types):
    """Neighbouring tensors take the types in turn."""
    turns = itertools.cycle(types)
    chosen = {name: next(turns) for name, tensor in contents.tensors.items() if tensor.ndim > 1}
    model = vllm_rocm.load_quantized(contents.quantized(chosen.get).write(path))
    fused(model, prompt("cpu"), 2)
    counts = []
    for new_tokens in (3, 4):
        with library.launches(run=False) as launches, TorchLaunches() as torchs:
            model.generate(prompt("cpu"), max_new_tokens=new_tokens, min_new_tokens=new_tokens)
        counts.append(len(launches) + len(torchs.ops))
    return counts[1] - counts[0]


@pytest.mark.parametrize("arch", ["gfx1030", "gfx942"])
@pytest.mark.parametrize("case", ["llama3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"])
def test_five_types_take_no_more_launches_than_one(path, arch, case):
    contents = converted(source_model(case))
    with vllm_rocm.simulate(arch):
        assert launches_of_a_step(contents, path, TYPES) == launches_of_a_step(contents, path, TYPES[:1])


@pytest.mark.parametrize("case", ["llama3", "qwen3_moe", "qwen3_5_moe_text"])
def test_mxfp4_joins_its_neighbours_launch_without_loss(path, case):
    contents = converted(source_model(case))
    with vllm_rocm.simulate("gfx1030"):
        single = launches_of_a_step(contents, path, ["Q4_0"])
        assert launches_of_a_step(contents, path, ["Q4_0", "MXFP4"]) <= single + 2 * LAYERS
    model = vllm_rocm.load_quantized(path)
    assert "nvfp4" in {getattr(weight, "type_name", "") for weight in quantized_weights(model).values()}
    assert_same_values(model, path)


@pytest.mark.parametrize(
    ("exponents", "is_zeros", "held_as"),
    [
        ((130, 113), False, "nvfp4"),
        ((130, 112), False, "mxfp4"),
        ((130, 0), True, "nvfp4"),
        ((130, 200), True, "nvfp4"),
        ((10, 10), False, "mxfp4"),
    ],
)
def test_mxfp4_stays_as_it_is_where_nvfp4_lacks_the_range(exponents, is_zeros, held_as):
    blocks = torch.randint(1, 8, (3, 2, 17), dtype=torch.uint8) * 17
    blocks[..., 0] = torch.tensor(exponents)
    if is_zeros:
        blocks[:, 1, 1:] = 0x80
    weight = vllm_rocm.BlockWeight.from_gguf(blocks.flatten(1), "MXFP4")
    assert as_nvfp4(weight).type_name == held_as
    assert torch.equal(as_nvfp4(weight).dequantize(), weight.dequantize())
