import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.int4_formats import Quantized
from tests.models import FAMILIES, error, tiny
from tests.support import assert_exact, launching
from vllm_rocm import Int4Weight, load_quantized, trace

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
LAYER = "model.layers.1.mlp.up_proj"


def compressed(group=(), **weights):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None, **dict(group)}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


SETTINGS = {
    "gptq": GPTQ,
    "gptq_v2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "gptq_act_order": GPTQ | {"desc_act": True},
    "awq": AWQ,
    "compressed_symmetric": compressed(),
    "compressed_act_order": compressed(symmetric=False, actorder="group"),
}


def packed(kind, q):
    if kind == "awq":
        return dict(zip(("qweight", "qzeros", "scales"), q.awq(), strict=True))
    if kind.startswith("gptq"):
        return dict(zip(("qweight", "qzeros", "scales", "g_idx"), q.gptq(kind == "gptq_v2"), strict=True))
    names = "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"
    return dict(zip(names, (*q.compressed_tensors(), torch.tensor(q.q.shape)), strict=True))


def write_checkpoint(folder, kind, family="Llama", shards=1, **changes):
    """Returns the dense model that the folder describes."""
    model = tiny(family, torch.float16, **changes)
    tensors = dict(model.named_parameters())
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, nn.Linear):
            q = Quantized.random(*layer.weight.shape, 32, torch.float16, zeros="symmetric" not in kind)
            q.scales /= 32
            q.g_idx = (torch.randperm(layer.in_features) // 32).int() if "act_order" in kind else None
            tensors.pop(f"{name}.weight").copy_(q.dense())
            tensors |= {f"{name}.{part}": t for part, t in packed(kind, q).items() if t is not None}
    files = [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    places = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save_file({name: t for name, t in tensors.items() if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config = model.config.to_dict() | {"quantization_config": SETTINGS[kind]}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


def assert_same_weights(model, dense):
    for name, expected in dense.named_parameters():
        owner, _, attribute = name.rpartition(".")
        weight = getattr(model.get_submodule(owner), attribute)
        assert isinstance(weight, Int4Weight) == name.endswith("proj.weight")
        assert_exact((weight.dequantize() if isinstance(weight, Int4Weight) else weight).cpu(), expected)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kind", SETTINGS)
def test_every_format_loads_without_loss(tmp_path, kind, shards):
    dense = write_checkpoint(tmp_path, kind, "Qwen2", shards)
    assert_same_weights(load_quantized(tmp_path), dense)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_model_runs_on_our_kernels(one_backend, tmp_path, family):
    dense = write_checkpoint(tmp_path, "gptq_act_order", family).to(one_backend.device)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    model = load_quantized(str(tmp_path), device=one_backend.device)
    ids = torch.randint(96, (1, 9))
    ids = ids.to(one_backend.device)
    with trace() as calls, launching():
        ours = model(ids).logits
    ops = [call.op for call in calls]
    assert ops.count("wvSplitK_int4_g") == 14 and ops.count("paged_flash_attention") == 2 and "torch" not in ops
    stock = dense(ids).logits
    exact = dense.float()(ids).logits
    assert error(ours, exact) <= 1.5 * error(stock, exact)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == dense.config.tie_word_embeddings
    assert model.generation_config.eos_token_id == 7 and not model.training


def test_no_dense_copy_is_made(tmp_path):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_floating_point() and not result.is_meta:
                sizes.append(result.numel())
            return result

    write_checkpoint(tmp_path, "awq")
    sizes = []
    with Watch():
        model = load_quantized(tmp_path, torch.bfloat16)
    assert max(sizes) == model.lm_head.weight.numel() < 128 * 128 and model.dtype == torch.bfloat16


def test_an_old_gptq_folder(tmp_path):
    dense = write_checkpoint(tmp_path, "gptq_act_order")
    edit_config(tmp_path, quantization_config=None)
    edit_tensors(tmp_path, {f"{LAYER}.bias": torch.zeros(160), "model.rotary_emb.inv_freq": torch.ones(32)})
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "desc_act": true}', encoding="utf-8-sig")
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_same_weights(load_quantized(tmp_path), dense)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "no quantization_config"),
        ("gptq", "expected a JSON object"),
        ({"quant_method": "fp8"}, "quant_method is 'fp8'"),
        (GPTQ | {"bits": 8}, "bits is 8; only 4-bit"),
        (GPTQ | {"checkpoint_format": "marlin"}, "is marlin"),
        (GPTQ | {"desc_act": True}, "g_idx is missing"),
        (GPTQ | {"desc_act": "no"}, "expected true or false"),
        (AWQ | {"bits": 3}, "bits is 3"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ, "q_proj: scales has shape"),
        (compressed(num_bits=8), "num_bits is 8"),
        (compressed(type="float"), "type 'float'"),
        (compressed({"input_activations": {"num_bits": 8}}), "quantizes activations"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_settings_that_are_refused(tmp_path, settings, message):
    write_checkpoint(tmp_path, "gptq")
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{LAYER}.weight_zero_point": None}, "up_proj.weight_zero_point is missing"),
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({"model.norm.weight": torch.ones(3)}, r"is float32 \[3\]"),
        ({"model.norm.weight": torch.full((128,), 1e6)}, "NaN or infinity as float16"),
        ({f"{LAYER}.weight_scale": torch.full((160, 4), torch.nan)}, "up_proj: scales holds NaN"),
        ({f"{LAYER}.bias": torch.ones(160)}, "has a bias"),
        ({"model.layers.2.input_layernorm.weight": torch.ones(128)}, "no place for 1"),
        (
            {
                f"{LAYER}.weight_packed": torch.ones(160, 32, dtype=torch.int32),
                f"{LAYER}.weight_g_idx": torch.arange(256) // 64,
            },
            "another bit width",
        ),
    ],
)
def test_tensors_that_are_refused(tmp_path, changes, message):
    write_checkpoint(tmp_path, "compressed_act_order")
    edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model-1.safetensors", lambda data: data[:-1], "model-1.safetensors is damaged"),
        ("model-1.safetensors", None, "lists model-1.safetensors"),
        ("model.safetensors.index.json", lambda data: b"{}", "no weight_map"),
        ("config.json", lambda data: data[:-1], "config.json is not valid JSON"),
        ("config.json", lambda data: data.replace(b'"llama"', b'"lama"'), "model_type is 'lama'"),
        ("config.json", lambda data: data.replace(b": 160", b': "many"'), "can't build"),
        ("config.json", lambda data: data.replace(b'"silu"', b'"SILU"'), "does not know 'SILU'"),
    ],
)
def test_damaged_files(tmp_path, name, damage, message):
    write_checkpoint(tmp_path, "gptq", shards=2)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    if damage:
        (tmp_path / name).write_bytes(damage(data))
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)
