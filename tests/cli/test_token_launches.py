"""`explain` lists the launches that a token really takes."""

import copy
from collections import Counter

import pytest
import torch
import transformers

import vllm_rocm
from tests.decode.cases import CASES
from tests.generation import fused, prompt
from tests.models import tiny
from tests.support import needs_simulator
from vllm_rocm._inspect.token_launches import token_launches
from vllm_rocm._runtime import cards, library
from vllm_rocm._transformers.api import swap_layers
from vllm_rocm._transformers.layers.slots import Slot, dense_slots
from vllm_rocm._weights.spec import int4_spec

QUICK = "llama", "gemma4_text", "deepseek_v3", "qwen4_exp_text"


@needs_simulator
@pytest.mark.parametrize("int4", [False, True], ids=["dense", "int4"])
@pytest.mark.parametrize("case", [pytest.param(one, marks=() if one in QUICK else pytest.mark.slow) for one in CASES])
def test_they_are_those_of_a_step(monkeypatch, case, int4):
    monkeypatch.setenv("VLLM_ROCM_GRAPHS", "0")  # The first graph is checked by launches of its own.
    family, changes = CASES[case]
    model = tiny(family, **changes)
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config)).bfloat16()
    for name, slot in dense_slots(model).items() if int4 else ():
        slot.install(vllm_rocm.Int4Weight.from_float(slot.matrix(), 32))
        Slot.named(outline, name).install(int4_spec(32).on_meta(*slot.shape))
    swap_layers(outline)
    vllm_rocm.accelerate(model)
    counts = []
    with vllm_rocm.simulate("gfx1100"):
        fused(model, prompt("cpu"), 2)
        for new_tokens in (3, 4):
            with library.launches() as launches:
                model.generate(prompt("cpu"), max_new_tokens=new_tokens)
            counts.append(Counter(launch.kernel for launch in launches))
        card = cards.simulation.card
    planned = Counter()
    for (_, kernel), count in token_launches(outline.eval(), card, 10).counts.items():
        planned[kernel] += count
    # The model's own modules make the inputs of its layers, in front of the step.
    assert not planned - (counts[1] - counts[0]), counts[1] - counts[0] - planned
    assert (counts[1] - counts[0] - planned).total() == (2 if "small" in case else 0), counts[1] - counts[0] - planned
