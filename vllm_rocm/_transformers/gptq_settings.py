"""Reads the settings of GPTQ and AWQ checkpoints."""

from typing import Any

import torch
from torch import Tensor

from vllm_rocm._transformers.layouts import Int4Layout
from vllm_rocm._transformers.schemes import Scheme, is_in_a_block
from vllm_rocm._transformers.settings import Settings, matches, word
from vllm_rocm._transformers.storage import DENSE, Storage
from vllm_rocm._weights import nibbles
from vllm_rocm._weights.int4 import Int4Weight

_GPTQ_TENSORS = ("qweight", "qzeros", "scales")

# These record how the values were chosen, or pick a kernel of another library. None changes what the tensors mean.
_GPTQ_HARMLESS = {
    "damp_percent", "damp_auto_increment", "static_groups", "true_sequential", "act_group_aware", "hyb_act", "mse",
    "dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs",
    "block_name_to_quantize", "model_name_or_path", "module_name_preceding_first_block", "model_file_base_name",
    "device", "pack_impl", "offload_to_disk", "offload_to_disk_path", "max_input_length", "use_cuda_fp16",
    "use_exllama", "disable_exllama", "exllama_config", "do_fuse", "fuse_max_seq_len", "modules_to_fuse",
    "autoround_version", "provider", "iters", "lr", "minmax_lr", "nsamples", "seqlen", "amp", "train_bs", "scale_dtype",
    "gradient_accumulate_steps", "low_gpu_mem_usage", "enable_minmax_tuning", "enable_norm_bias_tuning",
    "enable_quanted_input", "quant_block_list", "to_quant_block_names", "fail_safe", "v2_alpha",
    "v2", "v2_memory_device", "gptaq", "gptaq_alpha", "gptaq_memory_device", "hessian_chunk_size",
}  # fmt: skip


def read_gptq(settings: Settings) -> Scheme:
    settings.require_four_bits("bits", "wbits")
    layouts = {word(value) for key in ("checkpoint_format", "format") if (value := settings.get(key)) is not None}
    if settings.flag("is_marlin_format"):
        layouts.add("marlin")
    if len(layouts) > 1 or not layouts <= {"gptq", "gptq_v2"}:
        found = " and ".join(sorted(layouts))
        raise ValueError(f"the checkpoint_format is {found}, which is unsupported; expected gptq or gptq_v2")
    is_v2 = "gptq_v2" in layouts
    meta = Settings("meta", settings.get("meta", default={}), "meta.", may_be_empty=True)
    writers = meta.names("quantizer")
    meta.refuse_the_rest(meta.entries.keys() - {"rotation", "adapter"})  # The others are notes on the calibration.
    # GPTQModel subtracts from the whole word, so a zero point of 0 borrows from its neighbour.
    borrows = not is_v2 and any("gptqmodel" in word(writer) for writer in writers)
    is_symmetric = settings.flag("sym")
    has_order = settings.flag("desc_act")
    settings.get("backend")
    layers = _GptqLayers(settings)

    def repack(qzeros: Tensor, **tensors: Any) -> Int4Weight:
        qzeros = qzeros + 0x11111111 if borrows and qzeros.dtype == torch.int32 else qzeros
        weight = Int4Weight.from_gptq(qzeros=qzeros, **tensors, v2=is_v2 or borrows)
        if is_symmetric:
            _refuse_shifted_zeros(weight, "sym is true", "the checkpoint_format is probably wrong")
        return weight

    required = (*_GPTQ_TENSORS, "g_idx") if has_order else _GPTQ_TENSORS
    return Scheme((Int4Layout(repack, required, ("g_idx",), layers.group_sizes, layers.notes),), layers.storage_of)


def read_awq(settings: Settings) -> Scheme:
    settings.require_four_bits("bits", "w_bit")
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, "gemm")
    if word(backend := settings.get("backend")) == "llm-awq":
        raise ValueError(f"backend is {backend!r}, whose layout is unsupported")
    is_symmetric = not settings.flag("zero_point", True)
    settings.get("sym", "desc_act", "meta")  # transformers writes GPTQ's defaults into these, and AWQ ignores them.
    layers = _GptqLayers(settings)

    def repack(**tensors: Any) -> Int4Weight:
        weight = Int4Weight.from_awq(**tensors)
        if is_symmetric:
            _refuse_shifted_zeros(weight, "zero_point is false", "one of the two is wrong")
        return weight

    return Scheme((Int4Layout(repack, _GPTQ_TENSORS, (), layers.group_sizes, layers.notes),), layers.storage_of)


class _GptqLayers:
    """The settings that GPTQ and AWQ share. It must be the last to read them."""

    def __init__(self, settings: Settings) -> None:
        settings.choice("pack_dtype", "int32", "torch.int32")
        settings.choice("act_bits", "16", "32")
        settings.choice("packing_format", "auto_round:auto_gptq", "auto_round:auto_awq")
        settings.choice("data_type", "int", "int_sym")
        self.group_size = settings.group_size("group_size", "q_group_size", default=128)
        self.has_head = settings.flag("lm_head")
        self.skipped = settings.names("modules_to_not_convert")
        self.chosen = tuple(settings.names("modules_in_block_to_quantize"))
        self.overrides: dict[str, int] = {}
        self.notes = ""
        dynamic = Settings("dynamic", settings.get("dynamic", default={}), may_be_empty=True)
        for pattern, entries in dynamic.entries.items():
            if pattern.startswith("-:"):
                self.overrides[pattern[2:]] = 0
                continue
            override = Settings(f"dynamic[{pattern!r}]", entries, f"dynamic[{pattern!r}].", may_be_empty=True)
            if (bits := override.get("bits", default=4)) != 4:
                self.notes = f"dynamic gives {bits!r} bits to the layers that match {pattern!r}"
            group_size = override.group_size("group_size", default=self.group_size)
            self.overrides[pattern.removeprefix("+:")] = group_size if bits == 4 else 0
            override.refuse_the_rest({"sym", "desc_act", *_GPTQ_HARMLESS})
        self.group_sizes = frozenset({self.group_size, *self.overrides.values()})
        settings.refuse_the_rest(_GPTQ_HARMLESS)

    def storage_of(self, layer: str) -> Storage:
        if is_in_a_block(layer):
            is_chosen = not self.chosen or layer.endswith(self.chosen)
        else:
            is_chosen = self.has_head and layer.endswith("lm_head")
        if not is_chosen or any(name in layer for name in self.skipped):
            return DENSE
        sizes = (size for pattern, size in self.overrides.items() if matches(pattern, layer))
        return Storage(next(sizes, self.group_size))


def _refuse_shifted_zeros(weight: Int4Weight, setting: str, cause: str) -> None:
    """Zero points that vary can only be real ones. Equal ones that are not 8 have been read the wrong way."""
    if weight.zeros.numel():
        zeros = nibbles.unpack_zeros(weight.zeros, weight.shape[0])
        if zeros.min() == zeros.max():
            raise ValueError(f"{setting}, and every zero point reads as {int(zeros.min())}, not 8; {cause}")
