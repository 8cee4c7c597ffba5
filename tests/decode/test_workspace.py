"""What the decoder keeps between calls is reused, bounded and never stale."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import vllm_rocm
from tests.generation import assert_as_accurate, by_layer, fused, logits_of, pair, prompt, workspace_of
from tests.models import multimodal
from vllm_rocm._runtime import tuning
from vllm_rocm._transformers.settings import KEPT_DECODER

LONGROPE = {
    **{"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 4, "factor": 2.0},
    **{"short_factor": [1.0] * 32, "long_factor": [9.0] * 32},
}
MODELS = {
    "dense": lambda: pair()[0],
    "int4 experts": lambda: vllm_rocm.accelerate(pair("Qwen3Next")[0], int4=True),
    "latent": lambda: pair("DeepseekV3")[0],
    "longrope": lambda: pair(rope_parameters=LONGROPE, max_position_embeddings=20)[0],
    "multimodal": lambda: vllm_rocm.accelerate(multimodal("Qwen3_5")),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_an_unchanged_model_is_inspected_once(one_backend, make):
    model = make().to(one_backend.device)
    fused(model, prompt(one_backend.device), 2)
    first = workspace_of(model)
    for sequences in (2, 1, 1):
        fused(model, prompt(one_backend.device, sequences), 2, logits_processor=[lambda _, scores: scores])
    assert workspace_of(model) is first


def test_a_new_tuning_table_is_followed(one_backend):
    model, _ = pair(device=one_backend.device)
    fused(model, prompt(one_backend.device), 2)
    first = workspace_of(model)
    tuning.reload()
    fused(model, prompt(one_backend.device), 2)
    assert workspace_of(model) is not first


def test_a_list_in_the_config_that_is_changed_in_place(one_backend):
    model, stock = pair("Ministral", one_backend.device, layer_types=["full_attention"] * 2, sliding_window=3)
    ids = prompt(one_backend.device)
    fused(model, ids)
    for each in (model, stock):
        each.config.layer_types[0] = "sliding_attention"
    assert_as_accurate(fused(model, ids), stock)


@pytest.mark.parametrize(
    "patch",
    [
        lambda patch: patch.setitem(
            ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", lambda *a, **k: sdpa_attention_forward(*a, **k)
        ),
        lambda patch: patch.setattr(modeling_llama, "rotate_half", lambda x: x),
        lambda patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda _, x: x),
        lambda patch: patch.setattr(torch.nn.functional, "silu", lambda x, inplace=False: x),
    ],
    ids=["registry", "function", "class", "torch"],
)
def test_code_that_is_patched_between_calls(one_backend, monkeypatch, patch):
    model, _ = pair(device=one_backend.device)
    fused(model, prompt(one_backend.device), 2)
    patch(monkeypatch)
    with vllm_rocm.trace() as calls:
        model.generate(prompt(one_backend.device), max_new_tokens=2)
    assert len(by_layer(calls)) == 1


def _other_weight(model):
    return torch.nn.Parameter(torch.randn_like(model.lm_head.weight), requires_grad=False)


CHANGES = {
    "in place": lambda model: model.model.layers[0].mlp.up_proj.weight.mul_(-1),
    "new data": lambda model: setattr(model.lm_head.weight, "data", _other_weight(model).data),
    "new parameter": lambda model: setattr(model.lm_head, "weight", _other_weight(model)),
    "transposed": lambda model: setattr(
        (weight := model.model.layers[0].self_attn.k_proj.weight), "data", weight.data.T
    ),
    "epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 30.0),
    "frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "cast": lambda model: model.half(),
    "quantized": lambda model: vllm_rocm.accelerate(model, int4=True),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changed_weights_are_noticed(one_backend, change):
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    logits_of(model, ids)
    before = logits_of(model, ids)
    change(model)
    after = logits_of(model, ids)
    assert not torch.equal(after, before)
    assert torch.equal(after, logits_of(copy.deepcopy(model), ids))


def test_the_model_copies_and_pickles_and_takes_its_workspace_with_it(one_backend):
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    expected = logits_of(model, ids)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits_of(copied, ids), expected)
    model.to(one_backend.device)
    assert KEPT_DECODER not in vars(model)
    fused(model, ids)
    held = [weakref.ref(one) for one in (workspace_of(model), model.lm_head.weight.untyped_storage())]
    gc.collect()
    gc.disable()  # A model's memory must not wait for the collector.
    try:
        del model
        assert [one() for one in held] == [None, None]
    finally:
        gc.enable()


def test_quantizing_frees_the_dense_weights_that_a_call_has_used(one_backend):
    model, _ = pair(device=one_backend.device)
    fused(model, prompt(one_backend.device))
    dense = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    vllm_rocm.accelerate(model, int4=True)
    assert dense() is None


def test_threads_on_one_model(one_backend):
    model, _ = pair(device=one_backend.device)
    prompts = [prompt(one_backend.device, 1 + index % 2) for index in range(6)]

    def work(ids):
        with vllm_rocm.simulate(one_backend.arch.id) if one_backend.device == "cpu" else nullcontext():
            fused(model, ids, 3, do_sample=True)
            return logits_of(model, ids)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, prompts))
    assert all(torch.equal(got, logits_of(model, ids)) for got, ids in zip(results, prompts, strict=True))


def test_a_call_from_within_a_call(one_backend):
    model, _ = pair(device=one_backend.device)
    ids = prompt(one_backend.device)
    expected = logits_of(model, ids)

    def nest(_, scores):
        model.generate(prompt(one_backend.device), max_new_tokens=2)
        return scores

    output = model.generate(
        ids, max_new_tokens=5, logits_processor=[nest], return_dict_in_generate=True, output_logits=True
    )
    assert torch.equal(torch.stack(output.logits), expected)
