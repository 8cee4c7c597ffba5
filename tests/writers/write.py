"""usage: python -m tests.writers.write TOOL FOLDER

Quantizes small models with one of the formats' own tools. Beside each checkpoint goes `logits.pt`: the logits of
that tool's own idea of the weights, with activations that are not rounded, and those of the dense model.
"""

import copy
import os
import sys
from pathlib import Path

import torch
import transformers

from tests.checkpoints import write_tokenizer
from tests.every_family import logits_of
from tests.models import tiny

# Every expert is chosen, so that rounding can't change the choice.
FAMILIES = {
    "Llama": {},
    "Qwen3Moe": {"moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 8},
    "GptOss": {},
    "GraniteMoe": {"num_local_experts": 2},
    "Llama4Text": {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size_mlp": 256},
}
MIXTURES = list(FAMILIES)[1:]
# The weights of what llm-compressor has no preset for.
CUSTOM_SCHEMES = {
    "int2": {"num_bits": 2, "group_size": 32},
    "int3_asym": {"num_bits": 3, "group_size": 64, "symmetric": False},
    "int8_asym": {"num_bits": 8, "strategy": "channel", "symmetric": False},
    "int8_tensor": {"num_bits": 8, "strategy": "tensor"},
}
# A recipe is the tool's name for a scheme, and then our words for its options.
JOBS = [
    *(("llm_compressor", "Llama", recipe) for recipe in ("W4A16 kv", "W4A16_ASYM", "FP8", "FP8_BLOCK", "MXFP4A16")),
    *(("llm_compressor", "Llama", recipe) for recipe in ("W4A8", "W4AFP8")),
    *(("llm_compressor", "Llama", recipe) for recipe in ("W8A16", "W8A8", "NVFP4", "NVFP4A16")),
    *(("llm_compressor", "Llama", recipe) for recipe in CUSTOM_SCHEMES),
    *(("llm_compressor", "Qwen3Moe", recipe) for recipe in ("W4A8", "W8A16", "W8A8", "NVFP4", *CUSTOM_SCHEMES)),
    *(("llm_compressor", family, recipe) for family in ("GptOss", "GraniteMoe") for recipe in ("W8A16", "NVFP4A16")),
    *(("llm_compressor", family, recipe) for family in MIXTURES for recipe in ("W4A16_ASYM", "FP8_DYNAMIC")),
    *(("auto_round", "Llama", f"W4A16 {options}") for options in ("", "asym", "tuned", "tuned asym")),
    *(("auto_round", "Llama", f"W4A16 tuned {name}") for name in ("auto_gptq", "auto_awq", "llm_compressor")),
    *(("auto_round", "Llama", f"{scheme} tuned") for scheme in ("MXFP4", "FP8_STATIC", "FP8_BLOCK")),
    ("auto_round", "Llama", "FP8_BLOCK tuned fp8"),
    *(("auto_round", "Llama", f"W{bits}A16 tuned {name}") for bits in (2, 3, 8) for name in ("", "auto_gptq")),
    *(("auto_round", "Llama", f"W{bits}A16 tuned asym") for bits in (2, 3)),  # It refuses that at 8 bits.
    *(
        ("auto_round", "Llama", recipe)
        for recipe in ("W4A16 tuned mixed", "W4A16 tuned mixed auto_gptq", "NVFP4 tuned")
    ),
    *(("auto_round", "Qwen3Moe", recipe) for recipe in ("W4A16", "W2A16 tuned", "W3A16 tuned asym", "W8A16 tuned")),
    *(("auto_round", family, "W4A16 tuned") for family in MIXTURES),
    *(("quark", "Llama", recipe) for recipe in ("int4_wo_128", "uint4_wo_32 order", "uint4_wo_per_channel")),
    *(("quark", "Llama", recipe) for recipe in ("fp8 kv", "ptpc_fp8", "mxfp4", "fp8 as_fp8")),
    ("quark", "Llama", "uint4_wo_128 awq"),
    *(("quark", "Qwen3Moe", recipe) for recipe in ("int4_wo_32", "int4_wo_per_channel", "fp8", "mxfp4")),
    *(("quark", "GptOss", recipe) for recipe in ("uint4_wo_64", "mxfp4")),
    ("modelopt", "Llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    ("modelopt", "Llama", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    ("modelopt", "Llama", "FP8_DEFAULT_CFG kv"),
    *(("modelopt", family, "FP8_DEFAULT_CFG") for family in ("Qwen3Moe", "GptOss", "Llama4Text")),
    *(("modelopt", family, "NVFP4_DEFAULT_CFG") for family in FAMILIES),
    *(
        ("modelopt", "Llama", recipe)
        for recipe in ("W4A16_NVFP4_CFG", "NVFP4_DEFAULT_CFG kv", "NVFP4_DEFAULT_CFG mixed")
    ),
]
CALIBRATION = torch.arange(3, 35).view(2, 16)


def name_of(job):
    return "-".join(" ".join(job).split())


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def llm_compressor(dense, out, scheme, *options):
    from compressed_tensors.quantization import disable_quantization
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.utils import load_context

    with load_context():
        model = load(dense)
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"} if "kv" in options else None
    ignored = ["lm_head", "re:.*router.*", "re:.*mlp.gate$"]
    chosen = {"targets": "Linear", "scheme": scheme}
    if scheme in CUSTOM_SCHEMES:
        chosen = {"config_groups": {"group_0": {"targets": ["Linear"], "weights": CUSTOM_SCHEMES[scheme]}}}
    recipe = QuantizationModifier(**chosen, ignore=ignored, kv_cache_scheme=cache)
    samples = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in CALIBRATION]
    oneshot(model=model, recipe=recipe, dataset=torch.utils.data.DataLoader(samples), pipeline="basic")
    model.save_pretrained(out)
    logits_of(model)  # It decompresses at its first call.
    return logits_of(model.apply(disable_quantization).float())


def auto_round(dense, out, scheme, *options):
    from auto_round import AutoRound
    from auto_round.wrapper import WrapperWALayer

    settings = {"sym": False} if "asym" in options else {}
    if "mixed" in options:
        settings["layer_config"] = {"self_attn": {"bits": 8}, "down_proj": {"bits": 3, "group_size": 64}}
    if "tuned" in options:
        settings |= {"iters": 1, "dataset": list(CALIBRATION.split(1)), "nsamples": 2, "seqlen": 16, "batch_size": 1}
    else:
        settings |= {"iters": 0, "disable_opt_rtn": True}
    method = next((option for option in options if option not in ("asym", "tuned", "mixed")), "auto_round")
    AutoRound(str(dense), scheme=scheme, **settings).quantize_and_save(out, format=method)
    if "tuned" not in options:  # It then goes from file to file, and holds no model.
        return logits_of(load(out))
    # Saving packs the model. The tuning is seeded, so a second run gives the same values.
    model, _ = AutoRound(str(dense), scheme=scheme, **settings).quantize()
    wrappers = {name: module for name, module in model.named_modules() if isinstance(module, WrapperWALayer)}
    for name, wrapper in wrappers.items():
        model.set_submodule(name, wrapper.orig_layer)
    model.float()
    if scheme == "W8A16":  # It holds its weights in bf16, which moves the largest by a quarter of a step.
        for layer in (module for module in model.modules() if torch.is_tensor(getattr(module, "scale", None))):
            scales = layer.scale.float().view(len(layer.weight), -1, 1)
            groups = layer.weight.data.view(*scales.shape[:2], -1)
            groups.div_(scales).round_().mul_(scales)
    return logits_of(model)


def quark(dense, out, scheme, *options):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization

    model = load(dense)
    preprocess_for_quantization(model)
    config = LLMTemplate.get(model.config.model_type).get_config(
        scheme, kv_cache_scheme="fp8" if "kv" in options else None, algorithm="awq" if "awq" in options else None
    )
    quantizer = ModelQuantizer(config)
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(list(CALIBRATION))))
    reference = copy.deepcopy(model)
    for module in reference.modules():
        if hasattr(module, "_input_quantizer"):
            module._input_quantizer = module._output_quantizer = None
    method = "fp8" if "as_fp8" in options else "quark"
    export_safetensors(model, out, custom_mode=method, pack_method="order" if "order" in options else "reorder")
    return logits_of(reference.float())


def modelopt(dense, out, scheme, *options):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers
    from modelopt.torch.quantization.nn.modules import tensor_quantizer

    tensor_quantizer.dynamic_block_quant = nvfp4_on_the_cpu
    config = getattr(mtq, scheme)
    if "kv" in options:
        config = mtq.update_quant_cfg_with_kv_cache_quant(config, mtq.FP8_KV_CFG["quant_cfg"])
    if "mixed" in options:
        in_fp8 = {"quantizer_name": "*self_attn*weight_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
        config = config | {
            "quant_cfg": [*config["quant_cfg"], in_fp8, in_fp8 | {"quantizer_name": "*self_attn*input_quantizer"}]
        }
    model = mtq.quantize(load(dense), config, lambda model: model(CALIBRATION))
    if "NVFP4" in scheme:  # The export starts with this, which gives q, k and v one factor and so other codes.
        requantize_resmooth_fused_llm_layers(model)
    kinds = ("input_quantizer", "bmm_quantizer")
    rounders = [m for name, m in model.named_modules() if name.endswith(kinds) and m.is_enabled]
    for rounder in rounders:
        rounder.disable()
    logits = logits_of(model)
    for rounder in rounders:
        rounder.enable()
    export_hf_checkpoint(model, export_dir=out)
    return logits


def nvfp4_on_the_cpu(values, block_size, amax, *_):
    """ModelOpt's own rounding of tensors, in place of a kernel that needs an NVIDIA card."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    factor = None if amax is None else amax.float() / (6 * 448)
    codes, scales, factor = NVFP4QTensor.quantize(values.contiguous(), block_size, weights_scaling_factor_2=factor)
    return codes.dequantize(values.dtype, scale=scales, double_scale=factor, block_sizes={-1: block_size})


def main(tool, root):
    os.chdir(root)  # AutoRound leaves a folder where it runs.
    torch.manual_seed(0)
    dense_logits = {}
    for family, settings in FAMILIES.items():
        model = tiny(family, intermediate_size=256, **settings)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.3)
        model.save_pretrained(root / family)
        write_tokenizer(root / family)
        dense_logits[family] = logits_of(model.float())
    for job in (job for job in JOBS if job[0] == tool):
        _, family, recipe = job
        out = root / name_of(job)
        logits = globals()[tool](root / family, str(out), *recipe.split())
        torch.save({"quantized": logits, "dense": dense_logits[family]}, out / "logits.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
