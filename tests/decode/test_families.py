"""The fused decoder computes each family's layer, in few launches."""

import copy
import re

import pytest
import torch

import vllm_rocm
from tests.decode.cases import CASES, dequantized, with_random_biases
from tests.decode.image_cases import IMAGE_CASES
from tests.generation import (
    RETURN_ALL,
    TorchLaunches,
    assert_as_accurate,
    assert_same_cache,
    by_layer,
    fused,
    fused_passes,
    pair,
    prompt,
)
from tests.models import multimodal, tiny
from tests.support import needs_simulator
from vllm_rocm._runtime import library
from vllm_rocm._transformers.generate.families import FAMILIES
from vllm_rocm._transformers.layers.linears import install_quantized
from vllm_rocm._transformers.layers.slots import dense_slots
from vllm_rocm._transformers.settings import KV_CACHE


def test_every_family_has_a_case():
    elsewhere = "gemma3", "qwen3_5", "qwen3_5_moe", "gemma4_assistant", "gemma4_unified_assistant"
    assert {case.split()[0] for case in (*CASES, *IMAGE_CASES, *elsewhere)} == set(FAMILIES)


@pytest.mark.parametrize("int4", [False, True], ids=["dense", "int4"])
@pytest.mark.parametrize("case", CASES)
def test_logits_and_cache_are_stocks(one_backend, case, int4):
    family, changes = CASES[case]
    stock = with_random_biases(tiny(family, device=one_backend.device, **changes))
    model = vllm_rocm.accelerate(copy.deepcopy(stock), int4=int4)
    ids = prompt(one_backend.device, 3)
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    output = fused(model, ids, 9, attention_mask=mask)
    exact = assert_as_accurate(output, dequantized(model, stock), attention_mask=mask)
    for cache in (output.cache, exact.cache):
        cache.reorder_cache(torch.tensor([0, 2]))  # What padding leaves in a cache means nothing.
    assert_same_cache(output.cache, exact.cache)


@pytest.mark.parametrize("int4", [False, True], ids=["dense", "int4"])
def test_every_arch(backend, int4):
    stock = tiny("Qwen3", torch.float16, backend.device, num_hidden_layers=1)
    model = vllm_rocm.accelerate(copy.deepcopy(stock), int4=int4)
    assert_as_accurate(fused(model, prompt(backend.device), 4), dequantized(model, stock))


FLOAT_FORMATS = {
    "fp8": vllm_rocm.Fp8Weight.from_float,
    "fp8 blocks": lambda weight: vllm_rocm.Fp8Weight.from_float(weight, block=True),
    "mxfp4": vllm_rocm.Mxfp4Weight.from_float,
}


def float_pair(family, device, name, **changes):
    model, stock = pair(family, device, hidden_size=256, num_hidden_layers=1, **changes)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            install_quantized(module, FLOAT_FORMATS[name](module.weight))
    return model, dequantized(model, stock)


@pytest.mark.parametrize("name", FLOAT_FORMATS)
@pytest.mark.parametrize("family", ["Llama", "Phi3"])
def test_fp8_and_mxfp4_on_every_arch(backend, family, name):
    model, stock = float_pair(family, backend.device, name, intermediate_size=256)
    with vllm_rocm.trace() as calls, library.launches() as launches:
        output = fused(model, prompt(backend.device), 4)
    assert "torch" not in {call.op for call in calls}
    assert any(re.match(rf"{name.split()[0]}_\w+<1, ", launch.kernel) for launch in launches)
    assert_as_accurate(output, stock)


@pytest.mark.parametrize("name", FLOAT_FORMATS)
@pytest.mark.parametrize("family", ["Qwen3Next", "Qwen3_5MoeText", "DeepseekV3"])
def test_hybrids_and_latent_attention_in_fp8_and_mxfp4(one_backend, family, name):
    model, stock = pair(family, one_backend.device, hidden_size=256, moe_intermediate_size=128)
    for slot in dense_slots(model).values():
        slot.install(FLOAT_FORMATS[name](slot.matrix()))
    with vllm_rocm.trace() as calls:
        output = fused(model, prompt(one_backend.device), 4)
    assert not [call for call in calls if call.op == "torch"]
    assert_as_accurate(output, dequantized(model, stock))


@pytest.mark.parametrize("width", [192, 200])
def test_a_block_or_a_tile_that_straddles_gate_and_up(one_backend, width):
    model, stock = float_pair("Phi3", one_backend.device, "fp8 blocks", intermediate_size=width)
    assert_as_accurate(fused(model, prompt(one_backend.device), 4), stock)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["Granite", "GraniteMoe"])
def test_granites_multipliers_in_a_long_prompt_and_on_given_embeddings(one_backend, family, dtype):
    model, stock = pair(family, one_backend.device, dtype, rms_norm_eps=0.1)
    ids = prompt(one_backend.device, length=40)
    output = fused(model, ids, 3)
    assert_as_accurate(output, stock)
    from_embeddings = fused(model, None, 3, inputs_embeds=model.get_input_embeddings()(ids))
    assert torch.equal(torch.stack(from_embeddings.logits), torch.stack(output.logits))


@pytest.mark.parametrize("family", ["Granite", "GraniteMoe"])
def test_granite_keeps_float16s_range(one_backend, family):
    stock = tiny(family, torch.float16, one_backend.device)
    stock.model.embed_tokens.weight[:, 5] = 1e4  # Times 3 it fits, and divided by the residual multiplier it does not.
    assert_as_accurate(fused(vllm_rocm.accelerate(copy.deepcopy(stock)), prompt(one_backend.device), 3), stock)


def test_a_granite_layer_with_a_multiplier_of_its_own_is_not_fused(one_backend):
    model, _ = pair("Granite", one_backend.device)
    fused(model, prompt(one_backend.device), 2)
    model.model.layers[1].residual_multiplier = 0.5
    with vllm_rocm.trace() as calls:
        model.generate(prompt(one_backend.device), max_new_tokens=2)
    assert by_layer(calls)[0] == "a layer's residual_multiplier is not the config's"


def test_layers_that_share_keys_skip_all_but_a_long_prompts_last_token(one_backend):
    model, stock = pair("Gemma4Text", one_backend.device, **CASES["gemma4_text small"][1])
    ids = prompt(one_backend.device, 2, 130)
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    output = fused(model, ids, 3, prompt_passes=2, attention_mask=mask)
    assert_as_accurate(output, stock, attention_mask=mask)


def test_gemma4_with_an_int8_cache_keeps_its_widest_heads_in_16_bits(one_backend):
    model, stock = pair("Gemma4Text", one_backend.device, **CASES["gemma4_text"][1])
    vars(model)[KV_CACHE] = "int8"
    output = fused(model, prompt(one_backend.device))
    assert [layer.store.is_int8 for layer in output.cache.layers] == [True, False]
    assert_as_accurate(output, stock)


def test_gemma3_with_an_image(one_backend):
    stock = multimodal("Gemma3").to(one_backend.device)
    stock.model.multi_modal_projector.mm_input_projection_weight.normal_()
    stock.config.image_token_index = 95
    ids = torch.tensor([[5, *[95] * 256, 7, 8]], device=one_backend.device)
    options = {
        "pixel_values": torch.randn(1, 3, 32, 32, device=ids.device),
        "token_type_ids": (ids == 95).long(),
        "suppress_tokens": [95],
    }
    assert_as_accurate(fused(vllm_rocm.accelerate(copy.deepcopy(stock)), ids, 4, 3, **options), stock, **options)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_static_rope_scalings(one_backend, rope):
    model, stock = pair(device=one_backend.device, rope_parameters={"rope_theta": 100.0, **rope})
    assert_as_accurate(fused(model, prompt(one_backend.device)), stock)


@pytest.mark.parametrize("family", ["Llama", "Phi3"])
def test_longrope_is_fused_on_both_sides_of_its_switch(one_backend, family):
    factors = {"short_factor": [1.0] * 32, "long_factor": [9.0] * 32, "factor": 2.0}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 10, **factors}
    extra = {"original_max_position_embeddings": 10} if family == "Phi3" else {}
    sizes = {"hidden_size": 256, "max_position_embeddings": 20}
    model, stock = pair(family, one_backend.device, rope_parameters=rope, **sizes, **extra)
    with vllm_rocm.trace() as calls:
        output = model.generate(prompt(one_backend.device), max_new_tokens=8, **RETURN_ALL)
    assert_as_accurate(output, stock)
    assert by_layer(calls)[0] == "the model changes its RoPE at this length"
    # Phi-3 starts its cache again there. Some releases of transformers put only the last token in it.
    is_whole = output.cache.get_seq_length() == 14
    assert fused_passes(calls) == 7 or (not is_whole and family == "Phi3")


@pytest.mark.parametrize("layout", ["one order", "two orders", "two formats"])
def test_act_order_and_mixed_layers(one_backend, layout):
    model, stock = pair(device=one_backend.device)
    for layer in model.model.layers:
        order = torch.randperm(128, device=one_backend.device).int()
        attention = layer.self_attn
        for module in (attention.q_proj, attention.k_proj, attention.v_proj, layer.mlp.gate_proj, layer.mlp.up_proj):
            is_odd = module in (attention.k_proj, layer.mlp.up_proj)
            if layout == "two formats" and is_odd:
                continue
            install_quantized(module, vllm_rocm.Int4Weight.from_float(module.weight, 32))
            if layout != "two formats":
                own = order.flip(0) if layout == "two orders" and is_odd else order
                module.weight.load_state_dict(module.weight.state_dict() | {"order": own})
    with vllm_rocm.trace() as calls:
        output = fused(model, prompt(one_backend.device))
    assert_as_accurate(output, dequantized(model, stock))
    assert {"torch", "join_products"} & {call.op for call in calls} == {"join_products"}


def _launches_of_a_step(family, layers, int4, kind=None, sequences=1):
    """Ours and torch's. Attention has room for enough keys to be split."""
    changes = {"sliding_window": 4096} if family == "GptOss" else {}
    changes |= {"layer_types": ["full_attention", kind][:layers]} if kind else {}
    # As in the published models, a shared expert has the size of a routed one.
    changes |= {"shared_expert_intermediate_size": 96} if family in ("Qwen3Next", "Qwen3_5MoeText") else {}
    # Nor are their small projections so small that they would be quantized in another way.
    changes |= {"linear_num_value_heads": 8} if family.startswith("Qwen3_5") else {}
    model = vllm_rocm.accelerate(tiny(family, num_hidden_layers=layers, **changes), int4=int4)
    fused(model, prompt("cpu", sequences), 2)  # The first call also inspects the model.
    counts = []
    for new_tokens in (3, 4):
        with library.launches() as launches, TorchLaunches() as torchs:
            model.generate(prompt("cpu", sequences), max_new_tokens=new_tokens)
        assert any(launch.kernel.startswith("decode_attention") and launch.splits > 1 for launch in launches)
        counts.append(torch.tensor([len(launches), len(torchs.ops)]))
    return counts[1] - counts[0]


def launches_of_a_layer(arch, family, *options):
    with vllm_rocm.simulate(arch):
        ours, torchs = _launches_of_a_step(family, 2, *options) - _launches_of_a_step(family, 1, *options)
    assert torchs == 0
    return ours


@needs_simulator
@pytest.mark.parametrize("arch", ["gfx1030", "gfx942"])
@pytest.mark.parametrize("int4", [False, True], ids=["dense", "int4"])
@pytest.mark.parametrize(
    ("family", "count"), [("Llama", 5), ("Qwen3", 5), ("Gemma3Text", 7), ("Qwen3Moe", 6), ("Mixtral", 6), ("GptOss", 6)]
)
def test_launches_of_a_layer(arch, int4, family, count):
    assert launches_of_a_layer(arch, family, int4) == count


@needs_simulator
@pytest.mark.parametrize(("family", "count"), [("Granite", 5), ("GraniteMoe", 6)])
def test_granites_multipliers_take_no_launch_in_a_layer(family, count):
    assert launches_of_a_layer("gfx1030", family, True) == count


@needs_simulator
@pytest.mark.parametrize(
    ("family", "kind", "in_int4", "in_16_bits"),
    [
        ("Glm4Moe", None, 6, 8),
        ("Qwen3Next", "linear_attention", 6, 8),
        ("Qwen3Next", "full_attention", 6, 8),
        ("Qwen3_5Text", "linear_attention", 5, 5),
        ("Qwen3_5MoeText", "linear_attention", 6, 8),
        ("DeepseekV3", None, 10, 12),
    ],
)
def test_launches_of_a_hybrid_or_latent_layer_or_one_with_a_shared_expert(family, kind, in_int4, in_16_bits):
    assert [launches_of_a_layer("gfx1030", family, int4, kind) for int4 in (True, False)] == [in_int4, in_16_bits]


@needs_simulator
@pytest.mark.parametrize("arch", ["gfx1030", "gfx1201", "gfx942"])
@pytest.mark.parametrize(
    ("family", "kind", "count"),
    [
        ("Llama", None, 5),
        ("Qwen3_5Text", "linear_attention", 5),
        ("Qwen3Moe", None, 7),
        ("Qwen3_5MoeText", "linear_attention", 7),
    ],
)
def test_no_norm_takes_a_launch_for_several_sequences(arch, family, kind, count):
    """The sum over a token's experts then does."""
    assert launches_of_a_layer(arch, family, 128, kind, 5) == count


@needs_simulator
@pytest.mark.parametrize(("arch", "count"), [("gfx1030", 5), ("gfx1201", 5 + 3), ("gfx942", 5 + 3)])
def test_an_int8_product_of_several_sequences_prepares_its_x_for_the_matrix_unit(arch, count):
    """In so small a model, the default recipe leaves only the gate and up in four bits."""
    assert launches_of_a_layer(arch, "Llama", True, None, 5) == count
