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
from vllm_rocm._weights.quantized import QuantizedWeight

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
LAYER = "model.layers.1.mlp.up_proj"


def compressed(group=(), **weights):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None, **dict(group)}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


SETTINGS = {
    "gptq": GPTQ,
    "gptq_symmetric": GPTQ | {"sym": True},
    "gptq_v2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "gptq_act_order": GPTQ | {"desc_act": True},
    "awq": AWQ,
    "compressed_symmetric": compressed(),
    "compressed_act_order": compressed(symmetric=False, actorder="group"),
}


def compressed_floats(layout="float-quantized", group=(), **weights):
    return compressed(group, **{"num_bits": 8, "type": "float", "group_size": None} | weights) | {"format": layout}


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MXFP4 = compressed_floats("mxfp4-pack-quantized", num_bits=4, group_size=32)
FLOAT_SETTINGS = {
    "fp8_block": FP8,
    "fp8_tensor": {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    "fp8_channel": FP8 | {"weight_block_size": None},
    "fbgemm_channel": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
    "compressed_tensor": compressed_floats("naive-quantized", strategy="tensor"),
    "compressed_channel": compressed_floats(strategy="channel"),
    "compressed_block": compressed_floats(strategy="block", block_structure=[128, 128]),
    "compressed_group": compressed_floats(group_size=128),
    "mxfp4": MXFP4,
}


def float_layer(kind, m, k):
    """A layer's tensors, and its values."""
    if kind == "mxfp4":
        codes = torch.randint(16, (m, k))
        scales = torch.randint(119, 123, (m, k // 32))
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (-1) ** (codes // 8)
        parts = {"weight_packed": (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": scales.byte()}
        return parts, values * 2.0 ** (scales.repeat_interleave(32, 1) - 127)
    rows, columns = {"tensor": (m, k), "channel": (1, k), "block": (128, 128), "group": (1, 128)}[kind.split("_")[1]]
    codes = (torch.randn(m, k) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (1 + torch.rand(-(-m // rows), -(-k // columns))) / 1000
    values = codes.float() * scales[torch.arange(m) // rows][:, torch.arange(k) // columns]
    parts = {"weight": codes, "weight_scale_inv" if kind == "fp8_block" else "weight_scale": scales}
    if kind == "fp8_tensor":
        parts |= {"weight_scale": scales[0, 0], "input_scale": torch.tensor(0.1)}
    return parts, values


def int4_layer(kind, m, k):
    q = Quantized.random(m, k, 32, torch.float16, zeros="symmetric" not in kind)
    q.scales /= 32
    q.g_idx = (torch.randperm(k) // 32).int() if "act_order" in kind else None
    return packed(kind, q), q.dense()


def packed(kind, q):
    if kind == "awq":
        return dict(zip(("qweight", "qzeros", "scales"), q.awq(), strict=True))
    if kind.startswith("gptq"):
        return dict(zip(("qweight", "qzeros", "scales", "g_idx"), q.gptq(kind == "gptq_v2"), strict=True))
    names = "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"
    return dict(zip(names, (*q.compressed_tensors(), torch.tensor(q.q.shape)), strict=True))


def write_checkpoint(folder, kind, family="Llama", shards=1, **changes):
    """Returns the dense model that the folder describes. Its fp8 and MXFP4 layers are in fp32."""
    model = tiny(family, torch.float16, **changes)
    tensors = dict(model.named_parameters())
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, nn.Linear):
            parts, values = (int4_layer if kind in SETTINGS else float_layer)(kind, *layer.weight.shape)
            del tensors[f"{name}.weight"]
            layer.weight.data = values.half() if kind in SETTINGS else values
            tensors |= {f"{name}.{part}": t for part, t in parts.items() if t is not None}
    files = [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    places = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save_file({name: t for name, t in tensors.items() if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config = model.config.to_dict() | {"quantization_config": (SETTINGS | FLOAT_SETTINGS)[kind]}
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
        assert isinstance(weight, QuantizedWeight) == name.endswith("proj.weight")
        assert_exact((weight.dequantize() if isinstance(weight, QuantizedWeight) else weight).cpu(), expected)


def write_tokenizer(folder, size=96):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(size)}, "w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
