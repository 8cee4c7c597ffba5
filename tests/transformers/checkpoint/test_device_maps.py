"""Models with the accelerate library's hooks."""

from collections import Counter
from functools import partial

import pytest
import torch
import transformers

from tests.checkpoints import write_checkpoint
from tests.models import tiny
from tests.support import assert_exact
from vllm_rocm import accelerate, load_quantized, trace

library = pytest.importorskip("accelerate")


def split_map(device):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], device
    )
    return places | {"model.layers.1": "disk"}


def assert_same_calls_and_logits(model, plain):
    ids = torch.randint(96, (1, 5), device=plain.device)
    results = []
    for each in (model, plain):
        with torch.no_grad(), trace() as calls:
            results.append((each(ids).logits, Counter(call.op for call in calls)))
    assert results[0][1] == results[1][1] and "torch" not in results[0][1] and results[0][1]["rms_norm"] == 5
    assert_exact(results[0][0], results[1][0])


@pytest.fixture
def device(one_backend):
    return 0 if one_backend.device == "cuda" else "cpu"


@pytest.mark.parametrize("int4", [False, True])
@pytest.mark.parametrize("hooks_first", [False, True])
def test_forced_hooks(device, tmp_path, int4, hooks_first):
    plain = tiny("Llama", device=device)
    model = tiny("Llama", device=device)
    model.load_state_dict(plain.state_dict())
    steps = [lambda m: accelerate(m, int4), lambda m: library.dispatch_model(m, {"": device}, force_hooks=True)]
    for step in reversed(steps) if hooks_first else steps:
        step(model)
    assert hasattr(model.lm_head, "_hf_hook")
    assert_same_calls_and_logits(model, accelerate(plain, int4))


def test_offloaded_layers(device, tmp_path):
    tiny("Llama").save_pretrained(tmp_path)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, use_kernels=False)  # Those need the network.
    model = accelerate(load(tmp_path, device_map=split_map(device), offload_folder=tmp_path / "offload"))
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    assert_same_calls_and_logits(model, accelerate(load(tmp_path).to(device)))
    with pytest.warns(UserWarning, match="7 layers, such as model.layers.1.self_attn.q_proj, stay dense"):
        accelerate(model, int4=128)
    with torch.no_grad(), trace() as calls:
        model(torch.ones(1, 1, dtype=torch.int64, device=device))
    assert Counter(call.op for call in calls)["int4_gemm"] == 8


@pytest.mark.parametrize("kind", ["gptq_act_order", "compressed_block", "mxfp4"])
def test_load_quantized_with_a_map(device, tmp_path, kind):
    write_checkpoint(tmp_path, kind)
    plain = load_quantized(tmp_path, device=device)
    assert_same_calls_and_logits(load_quantized(tmp_path, device_map="auto"), plain)
    with pytest.warns(UserWarning, match="offloads only the dense weights"):
        model = load_quantized(tmp_path, device_map=split_map(device))
    assert model.hf_device_map["model.layers.1"] == "disk"
    assert_same_calls_and_logits(model, plain)
