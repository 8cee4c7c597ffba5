"""A tiny W4A16 checkpoint of Flash-Next with its MTP layer. It splits four ways as badly as the published one."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import compressed, edit_config, packed
from tests.int4_formats import Quantized
from tests.models import tiny

HIDDEN = 256
STREAMS = 4
GROUP = 128
# The embedding then outweighs the layers so far that a drafter which passes it on is often right.
EMBEDDING_SIZE = 1.0
SIZES = {
    "hidden_size": HIDDEN,
    "initializer_range": 0.05,
    "eos_token_id": 5,  # The prompts hold it, so some n-grams stop at it.
    # Attention is last. Rounding may change a choice of blocks, which then harms no later token.
    "layer_types": ["linear_attention", "linear_attention", "indexed_attention"],
    "num_hidden_layers": 3,
    "hc_count": STREAMS,
    "hc_lowrank": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "output_gate_type": "sigmoid",
    "num_attention_heads": 12,
    "num_key_value_heads": 2,  # Two ranks hold each.
    "head_dim": 256,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 32,  # Under half of the long prompts.
    "indexer_compress_ratio": 4,
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 640,  # A rank has 160, which groups of 128 do not divide.
    "shared_expert_intermediate_size": 128,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 3,
    "mtp_num_hidden_layers": 1,
}


def _mtp_layer(tensors):
    """It passes the embedding on to a copy of the model's attention layer."""
    last = f"model.layers.{SIZES['num_hidden_layers'] - 1}."
    copied = (name for name in tensors if name.startswith((last, "model.hyper_connection_mixer.")))
    mtp = {name.replace(last, "model.layers.0.").removeprefix("model."): tensors[name] for name in copied}
    mtp["fc_embedding.weight"] = (EMBEDDING_SIZE * torch.eye(HIDDEN)).half()
    mtp["fc_hidden.weight"] = (torch.randn(HIDDEN, HIDDEN) / 200).half()
    mtp["pre_fc_norm_embedding.weight"] = torch.zeros(HIDDEN).half()
    mtp["pre_fc_norm_hidden.weight"] = torch.zeros(STREAMS * HIDDEN).half()
    return {f"mtp.{name}": tensor.clone() for name, tensor in mtp.items()}


def add_vision_config(folder, family):
    """Gives the folder the names and the config of a published checkpoint. Its tower has no weights."""
    file = folder / "model.safetensors"
    tensors = {re.sub(r"^model\.", "model.language_model.", name): t.clone() for name, t in load_file(file).items()}
    save_file(tensors, file)
    text = json.loads((folder / "config.json").read_text())
    settings = {name: text.pop(name) for name in ("architectures", "quantization_config")}
    settings["architectures"] = [f"{family}ForConditionalGeneration"]
    getattr(transformers, f"{family}Config")(text_config=text, **settings).save_pretrained(folder)


def write(folder, family="Qwen4Exp", **changes):
    """Only the routed experts are quantized. Returns the model in fp32."""
    torch.manual_seed(0)
    model = tiny(f"{family}Text", torch.float16, **SIZES | changes)
    model.model.embed_tokens.weight.normal_(std=EMBEDDING_SIZE)
    for name, parameter in model.named_parameters():
        if name.endswith(("ple.conv1d.weight", "ngram_embedding.weight")):
            parameter.normal_(std=0.25)
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    dense = {name: tensor.clone() for name, tensor in load_file(file).items()}
    stored = dict(dense)
    for name in [name for name in dense if ".experts." in name]:
        weight = Quantized.random(*stored.pop(name).shape, GROUP, torch.float16, zeros=False)
        weight.scales /= 64
        dense[name] = weight.dense().float()
        parts = packed("compressed_symmetric", weight)
        stored |= {name.removesuffix("weight") + part: t.contiguous() for part, t in parts.items() if t is not None}
    save_file(dense, file)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, disable_mmap=True)
    save_file(stored | _mtp_layer(stored), file)
    experts_alone = {"targets": [r"re:.*\.experts\.\d+\.(gate|up|down)_proj$"]}
    edit_config(folder, quantization_config=compressed(experts_alone, group_size=GROUP))
    return reference
