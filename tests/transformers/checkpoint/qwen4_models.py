"""Tiny models of Flash-Next's blocks, and checkpoints of them as they are published."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import compressed, edit_config, int4_layer
from tests.models import EXTRAS, SIZES, tiny

TABLE = "layers.0.ple.ple_embedding.ngram_embedding"
SHARDS = 12

_BLOCKS = EXTRAS["Qwen3_5Text"] | {
    "hc_lowrank": 32,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
_NGRAMS = {
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ple_embed_dim": 4 * 160,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": SHARDS,
    "eos_token_id": 8,
}
SETTINGS = {
    "Qwen4": _BLOCKS,
    "Qwen4Moe": EXTRAS["Qwen3_5MoeText"] | _BLOCKS,
    "Qwen4Exp": EXTRAS["Qwen3_5MoeText"] | _BLOCKS | _NGRAMS,
}


def qwen4(family="Qwen4Exp", dtype=torch.bfloat16, **changes):
    return tiny(f"{family}Text", dtype, **SETTINGS[family] | changes)


def with_a_tower(family, dtype=torch.float16):
    tower = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
    config = getattr(transformers, f"{family}Config")(text_config=SIZES | SETTINGS[family], vision_config=tower)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval().requires_grad_(False)


def table_of(model):
    return model.get_decoder().get_submodule(TABLE)


def stored_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def write_in_two_files(folder, tensors):
    for file in folder.glob("*.safetensors*"):
        file.unlink()
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name].clone() for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def write_w4a16(folder, source, more=None):
    """Only the routed experts are quantized, or else the MLP. Returns the dense model that the folder describes."""
    source.save_pretrained(folder)
    tensors = stored_in(folder) | (more or {})
    packed = {}
    for name in [name for name in tensors if re.search(r"mlp\.(experts\.\d+\.)?\w+_proj\.weight$", name)]:
        parts, values = int4_layer("compressed_symmetric", *tensors[name].shape)
        tensors[name] = values.to(source.dtype)
        packed[name] = {name.replace("weight", part): each for part, each in parts.items() if each is not None}
    assert packed
    write_in_two_files(folder, tensors)
    dense = type(source).from_pretrained(folder).requires_grad_(False)
    for name, parts in packed.items():
        tensors = {key: each for key, each in tensors.items() if key != name} | parts
    write_in_two_files(folder, tensors)
    edit_config(folder, quantization_config=compressed())
    return dense
