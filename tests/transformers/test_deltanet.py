"""`accelerate` on Gated DeltaNet's layers, and on the attention of models with unusual heads."""

import copy
import pickle

import pytest
import torch
import transformers

import vllm_rocm
from tests.generation import pair, prompt
from tests.models import EXTRAS, error, logits_in_pieces, tiny
from vllm_rocm._transformers.coverage import parts_of

each_family = pytest.mark.parametrize("family", ["Qwen3Next", "Qwen3_5Text", "Qwen3_5MoeText"])


def assert_as_accurate(model, stock, run):
    exact = run(copy.deepcopy(stock).float())
    with vllm_rocm.trace() as calls:
        ours = run(model)
    assert error(ours, exact) <= 1.5 * error(run(stock), exact)
    return [call.op for call in calls]


@each_family
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_a_padded_batch_in_pieces(one_backend, family, static):
    model, stock = pair(family, one_backend.device)
    ids = prompt(one_backend.device, 2, 45)
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    ops = assert_as_accurate(model, stock, lambda each: logits_in_pieces(each, ids, static, (3, 1, 40, 1), mask)[:, 2:])
    assert ops.count("causal_conv1d") == ops.count("gated_delta_rule") == 4


@each_family
def test_the_layer_is_covered_and_survives_a_pickle(one_backend, family):
    model, stock = pair(family, one_backend.device)
    assert not [part for part in parts_of(model) if "linear_attn" in part.name and part.reason]
    ids = prompt(one_backend.device)
    restored = pickle.loads(pickle.dumps(model))
    assert "gated_delta_rule" in assert_as_accurate(restored, stock, lambda each: each(ids, use_cache=False).logits)


@pytest.mark.parametrize(
    ("family", "gate"), [("Qwen4Text", "sigmoid"), ("Qwen4MoeText", "silu"), ("Qwen4ExpText", "sigmoid")]
)
def test_qwen4s_layer_with_either_gate(one_backend, family, gate):
    experts = {} if family == "Qwen4Text" else EXTRAS["Qwen3_5MoeText"]
    sizes = EXTRAS["Qwen3_5Text"] | experts | {"hc_lowrank": 32, "indexer_budget": 64, "indexer_compress_ratio": 4}
    indexer = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64}
    layers = {"layer_types": ["linear_attention", "indexed_attention"]}
    model, stock = pair(family, one_backend.device, output_gate_type=gate, **sizes | indexer | layers)
    ids = prompt(one_backend.device, 2, 12)
    assert assert_as_accurate(model, stock, lambda each: logits_in_pieces(each, ids)).count("gated_delta_rule") == 6
    assert model.model.layers[0].linear_attn.as_values().has_sigmoid_gate == (gate == "sigmoid")


def test_a_compiled_step_runs_the_kernels(one_backend):
    model, stock = pair("Qwen3Next", one_backend.device)
    ids = prompt(one_backend.device, 1, 6)
    compiled = {model: torch.compile(model, fullgraph=True, backend="aot_eager")}
    ops = assert_as_accurate(
        model, stock, lambda each: logits_in_pieces(each, ids, True, (4, 1, 1), decode=compiled.get(each))
    )
    assert ops.count("gated_delta_rule") == 3


def test_gradients_take_the_stock_layer(one_backend):
    model, _ = pair("Qwen3_5Text", one_backend.device)
    layer = model.model.layers[0].linear_attn.requires_grad_()
    with vllm_rocm.trace() as calls:
        model(prompt(one_backend.device)).logits.sum().backward()
    assert layer.A_log.grad.any() and "gated_delta_rule" not in [call.op for call in calls]


def test_states_that_beam_search_has_reordered_are_the_ones_that_go_on(one_backend):
    model, stock = pair("Qwen3_5Text", one_backend.device)
    ids = prompt(one_backend.device, 3)

    def run(each):
        cache = transformers.DynamicCache(config=each.config)
        each(ids[:, :5], past_key_values=cache)
        cache.reorder_cache(torch.tensor([2, 2, 0], device=ids.device))
        return torch.cat([each(token, past_key_values=cache).logits for token in ids[:, 5:].split(1, 1)], 1)

    assert assert_as_accurate(model, stock, run).count("gated_delta_rule") == 3


@pytest.mark.parametrize("family", ["DeepseekV3", "Gemma4Text"])
def test_narrow_values_and_heads_of_512_run_on_our_attention(one_backend, family):
    stock = tiny(family, device=one_backend.device)
    model = vllm_rocm.accelerate(copy.deepcopy(stock))
    ids = prompt(one_backend.device, 2, 12)
    with vllm_rocm.trace() as calls:
        model(ids, past_key_values=transformers.DynamicCache(config=model.config))
    assert [call.op for call in calls].count("paged_flash_attention") == 2
    assert_as_accurate(model, stock, lambda each: logits_in_pieces(each, ids))


@pytest.mark.parametrize("kept", [1, 5])
def test_gemma_4_with_shared_keys_runs_on_our_attention(one_backend, kept):
    """Its last layers see only the queries whose logits are kept."""
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    stock = tiny("Gemma4Text", device=one_backend.device, num_kv_shared_layers=2, **layers)
    model = vllm_rocm.accelerate(copy.deepcopy(stock))
    ids = prompt(one_backend.device, 2, 12)
    with vllm_rocm.trace() as calls:
        model(ids, logits_to_keep=kept)
    assert [call.op for call in calls].count("paged_flash_attention") == 4
    assert_as_accurate(model, stock, lambda each: each(ids, logits_to_keep=kept).logits)
