"""Which storage each of vLLM's methods for experts has."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm.gguf.experts import GgufStorage
from vllm_rocm._vllm.gptq.experts import GptqExpertsMethod, GptqStorage
from vllm_rocm._vllm.moe.block_storage import ByteStorage, Gptq8Storage, Nvfp4Storage, WordStorage
from vllm_rocm._vllm.moe.storage import (
    ExpertStorage,
    Fp8Storage,
    Int4Storage,
    Mxfp4Storage,
    RefinedFp8Storage,
    SplitGroupsStorage,
)
from vllm_rocm._weights.block import nvfp4
from vllm_rocm._weights.row_major import WHOLE_ROW

_PACKED_MXFP4 = (
    "PackedMxfp4MoEMethod",
    "CompressedTensorsW4A4Mxfp4MoEMethod",
    "CompressedTensorsW4A8Mxfp4MoEMethod",
    "INCMxfp4MoEMethod",
)


def storage_of(method: Any) -> ExpertStorage:
    """Raises UnsupportedError for any other method, a subclass included: that may store its weights otherwise."""
    match type(method).__name__:
        case "UnquantizedFusedMoEMethod":
            return ExpertStorage()
        case "MoeWNA16Method":
            config = method.quant_config
            # vLLM splits the groups until they divide a rank's share.
            sizes = method.moe.hidden_dim, method.moe.intermediate_size_per_partition
            group = math.gcd(config.group_size, *sizes) if config.group_size > 0 else 0
            if not group:
                raise UnsupportedError("GPTQ's or AWQ's experts have one scale for each row")
            if config.weight_bits == 8:
                return Gptq8Storage(group, config.has_zp)
            return Int4Storage(group, ("qweight", "scales", "qzeros"), config.has_zp)
        case "CompressedTensorsWNA16MoEMethod":
            group = _group_size_of(method)
            if method.num_bits != 4:
                return WordStorage(method.num_bits, group, not method.symmetric)
            names = "weight_packed", "weight_scale", "weight_zero_point"
            share = method.moe.intermediate_size_per_partition
            if group != WHOLE_ROW and share % group:
                return SplitGroupsStorage(group, share, names, not method.symmetric)
            return Int4Storage(group, names, not method.symmetric)
        case "CompressedTensorsW8A8Int8MoEMethod":
            return ByteStorage(8, WHOLE_ROW)
        case "CompressedTensorsW4A8Int8MoEMethod":
            return ByteStorage(4, _group_size_of(method))
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            return Nvfp4Storage("nvfp4", "weight_packed", "weight_global_scale", method.use_a16)
        case "ModelOptNvFp4FusedMoE" if method.quant_config.group_size == nvfp4.GROUP and not method.csf_scales:
            return Nvfp4Storage("modelopt_nvfp4", "weight", "weight_scale_2", method.use_a16)
        case GptqExpertsMethod.__name__:
            return GptqStorage(method)
        case "GGUFMoEMethod":
            return GgufStorage(method)
        case "Fp8MoEMethod" if method.weight_scale_refine:
            return RefinedFp8Storage(method)
        case "Fp8MoEMethod":
            block = method.moe_block_shape
            return Fp8Storage(block, method.weight_scale_name, "fp8_block" if block else "fp8_tensor")
        case "CompressedTensorsW8A8Fp8MoEMethod":
            block = method.weight_block_size
            return Fp8Storage(block, "weight_scale", "w8a8_block" if block else "w8a8_channel")
        case "GptOssMxfp4MoEMethod":
            return Mxfp4Storage("weight", "gpt_oss", getattr(method, "activation_key", None) is not None)
        case name if name in _PACKED_MXFP4:
            # A method that does not say how it rounds its activations rounds them to MXFP4.
            return Mxfp4Storage("weight_packed", "mxfp4", getattr(method, "activation_key", "mxfp4") is not None)
    raise UnsupportedError(f"the format is {type(method).__name__}'s")


def _group_size_of(method: Any) -> int:
    return method.group_size if method.group_size > 0 else WHOLE_ROW


@contextmanager
def allowing_scales_by_row() -> Iterator[None]:
    """vLLM's method for compressed-tensors' integers can load such scales, but asserts that there are groups."""
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_wna16,
    )

    kind = compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod
    build = kind.__init__

    def build_as_if_in_groups(method: Any, weights: Any, *args: Any, **kwargs: Any) -> None:
        build(method, weights.model_copy(update={"strategy": "group"}), *args, **kwargs)
        method.weight_quant = weights
        method.strategy = weights.strategy

    with mock.patch.object(kind, "__init__", build_as_if_in_groups):
        yield
