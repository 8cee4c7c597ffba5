"""The fused decoder on models with recurrent layers or latent attention."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file

import vllm_rocm
from tests.checkpoints import write_checkpoint
from tests.generation import (
    RETURN_ALL,
    assert_as_accurate,
    assert_same_cache,
    by_layer,
    forced,
    fused,
    pair,
    prompt,
)
from tests.models import multimodal, tiny

each_family = pytest.mark.parametrize("family", ["Qwen3Next", "DeepseekV3"])


@each_family
def test_state_does_not_leak_between_requests(one_backend, family):
    model, stock = pair(family, one_backend.device)
    fused(model, prompt(one_backend.device, length=40))
    ids = prompt(one_backend.device, length=1)
    fresh = vllm_rocm.accelerate(copy.deepcopy(stock))
    assert torch.equal(*(torch.stack(fused(each, ids).logits) for each in (model, fresh)))


@each_family
def test_a_cache_that_is_handed_back_has_not_run_past_the_stop(one_backend, family):
    model, stock = pair(family, one_backend.device)
    ids = prompt(one_backend.device)
    output = fused(model, ids, 9, stopping_criteria=[lambda ids, *_, **__: ids[:, 0] * 0 + ids.shape[1] >= 11])
    assert len(output.logits) == 4
    assert_same_cache(output.cache, forced(copy.deepcopy(stock).float(), output).cache)


@each_family
def test_a_conversation_goes_on_from_its_cache(one_backend, family):
    model, stock = pair(family, one_backend.device)
    cache = transformers.DynamicCache(config=model.config)
    first = fused(model, prompt(one_backend.device), past_key_values=cache)
    fused(model, prompt(one_backend.device))  # It must not write to the cache that was handed back.
    ids = torch.cat([first.sequences, prompt(one_backend.device, length=35)], 1)
    assert_as_accurate(fused(model, ids, past_key_values=cache), stock)


def test_the_absorbed_weights_follow_the_models(one_backend):
    model, stock = pair("DeepseekV3", one_backend.device)
    ids = prompt(one_backend.device)
    fused(model, ids)
    for each in (model, stock):
        each.model.layers[0].self_attn.kv_b_proj.weight.neg_()
    assert_as_accurate(fused(model, ids), stock)


@pytest.mark.parametrize(
    "changes",
    [
        {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
        {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "head_dim": 64},
        {"rope_parameters": {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ],
    ids=["no latent for q", "the published sizes", "yarn"],
)
def test_deepseeks_variants(one_backend, changes):
    model, stock = pair("DeepseekV3", one_backend.device, **changes)
    assert_as_accurate(fused(model, prompt(one_backend.device, 2)), stock)


def test_gates_in_fp32_and_small_projections_that_stay_dense(one_backend):
    """Published checkpoints have both."""
    model, stock = pair("Qwen3Next", one_backend.device)
    for each in (model, stock):
        each.model.layers[0].linear_attn.A_log.data = each.model.layers[0].linear_attn.A_log.float()
    wide = model.model.layers[0].linear_attn.in_proj_qkvz
    vllm_rocm.accelerate(wide, int4=True)
    stock.model.layers[0].linear_attn.in_proj_qkvz.weight.copy_(wide.weight.dequantize())
    with vllm_rocm.trace() as calls:
        output = fused(model, prompt(one_backend.device))
    assert "torch" not in {call.op for call in calls}
    assert_as_accurate(output, stock)


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe"])
def test_qwen3_5_with_an_image(one_backend, family):
    stock = multimodal(family).to(one_backend.device)
    stock.config.image_token_id = 95
    ids = torch.tensor([[5, 6, *[95] * 6]], device=one_backend.device)
    options = {
        "pixel_values": torch.randn(24, 3 * 2 * 16 * 16, device=ids.device),
        "image_grid_thw": torch.tensor([[1, 4, 6]], device=ids.device),
        "mm_token_type_ids": (ids == 95).int(),
        "suppress_tokens": [95],
    }
    assert_as_accurate(fused(vllm_rocm.accelerate(copy.deepcopy(stock)), ids, 4, **options), stock, **options)


@pytest.mark.parametrize(
    ("family", "name"), [("Qwen3Next", "l2norm"), ("DeepseekV3", "apply_rotary_pos_emb_interleave")]
)
def test_a_replaced_function_is_still_called(one_backend, monkeypatch, family, name):
    model, stock = pair(family, one_backend.device)
    file = getattr(transformers.models, model.config.model_type)
    file = getattr(file, f"modeling_{model.config.model_type}")
    monkeypatch.setattr(file, name, lambda x, *rest, **_: x / 8 if name == "l2norm" else (x, rest[0]))
    with vllm_rocm.trace() as calls:
        output = model.generate(prompt(one_backend.device), max_new_tokens=3, **RETURN_ALL)
    assert by_layer(calls) == [f"{name} has been replaced"]
    assert_as_accurate(output, stock)


def test_a_checkpoint_that_quantizes_the_shared_experts_gate_is_fused(one_backend, tmp_path):
    write_checkpoint(tmp_path, "fp8_block", "Qwen3Next")
    assert "model.layers.0.mlp.shared_expert_gate.weight_scale_inv" in load_file(tmp_path / "model.safetensors")
    fused(vllm_rocm.load_quantized(tmp_path, device=one_backend.device), prompt(one_backend.device))


def test_gpt_oss_in_float16_is_told_the_real_cause(one_backend, tmp_path):
    tiny("GptOss").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16).to(one_backend.device)
    with vllm_rocm.trace() as calls:
        vllm_rocm.accelerate(model, int4=True).generate(prompt(one_backend.device), max_new_tokens=2)
    assert by_layer(calls) == ["the model's weights are not all float16 or all bfloat16"]
