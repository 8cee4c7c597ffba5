"""Writes and edits checkpoints, from each format's description."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests.int4_formats import Quantized
from tests.models import tiny
from tests.support import assert_exact
from vllm_rocm import Int4Weight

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


def write_tokenizer(folder, size=96):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(size)}, "w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
