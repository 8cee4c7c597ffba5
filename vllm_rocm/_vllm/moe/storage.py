"""How each of vLLM's methods stores a layer's experts, and how our kernels read that.

A `side` is the start of a parameter's name: "w13" for gate and up, and "w2" for down.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from vllm_rocm._ops.gemm.fused_linear import Linear
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._weights import mxfp4
from vllm_rocm._weights.fp8 import BLOCK, CODE_DTYPE, FP8, FP8_BY_BLOCK, FP8_BY_ROW, Fp8Weight
from vllm_rocm._weights.int4 import INT4, Int4Weight
from vllm_rocm._weights.mxfp4 import Mxfp4Weight
from vllm_rocm._weights.nibbles import EVEN_FIRST, IN_ORDER, pack, pack_zeros, reorder_in_place, unpack
from vllm_rocm._weights.packed import PackedWeight, dense
from vllm_rocm._weights.spec import DENSE, WeightSpec, int4_spec


class ExpertStorage:
    """16-bit experts, which need no conversion. The quantized formats derive from it."""

    spec: WeightSpec = DENSE
    exceeds_fp16 = False  # Whether a value of the converted weights could overflow fp16.
    checkpoint = "dense"  # The kind in `checks/checkpoints.py` that vLLM loads in the same way.
    width_multiple = 1  # Tensor parallelism shares an expert's width out in these.
    rounds_activations = False  # The checkpoint asks for it, and our kernels don't do it.

    def convert(self, layer: Any, side: str) -> bool:
        """Brings the loaded parameters into our layout. Returns whether a value could overflow fp16."""
        return False

    def codes_name(self, side: str) -> str:
        return f"{side}_weight"

    def as_loaded(self, codes: Tensor, side: str) -> Tensor:
        """Undoes `convert` on the largest parameter. It may write to it."""
        return codes

    def projection(self, layer: Any, side: str) -> Linear:
        """It is read at each call, because vLLM may move or replace a parameter."""
        return Linear(dense(getattr(layer, f"{side}_weight")), getattr(layer, f"{side}_bias", None))


class _Quantized(ExpertStorage):
    format_id: int
    names: tuple[str, ...]  # Of the codes, the scales and, if there are any, the zero points.

    def codes_name(self, side: str) -> str:
        return f"{side}_{self.names[0]}"

    def projection(self, layer: Any, side: str) -> Linear:
        tensors = [getattr(layer, f"{side}_{name}").data.flatten(0, 1) for name in self.names]
        weight = PackedWeight(self.format_id, *tensors)._replace(exceeds_fp16=self.exceeds_fp16)
        return Linear(weight, getattr(layer, f"{side}_bias", None))

    def parameter(self, layer: Any, side: str, index: int) -> Tensor:
        return getattr(layer, f"{side}_{self.names[index]}").data

    def replace(self, layer: Any, side: str, index: int, tensor: Tensor) -> None:
        replace_parameter(layer, f"{side}_{self.names[index]}", tensor)


class _Int4(_Quantized):
    format_id = INT4.id

    def __init__(self, bits: int, group: int, names: tuple[str, str, str], has_zeros: bool) -> None:
        if bits != 4 or group < 1:
            raise UnsupportedError("integer experts are not 4 bits in groups")
        self.spec = int4_spec(group)
        self.names = names if has_zeros else names[:2]
        self.is_in_bytes = names[0] == "qweight"
        kinds = ("gptq", "awq") if self.is_in_bytes else ("int4", "int4_with_zeros")
        self.checkpoint = kinds[has_zeros]

    def as_loaded(self, codes: Tensor, side: str) -> Tensor:
        for expert in codes:
            expert.copy_(pack(unpack(expert, EVEN_FIRST), IN_ORDER))
        return codes.view(torch.uint8) if self.is_in_bytes else codes

    def convert(self, layer: Any, side: str) -> bool:
        words = self.parameter(layer, side, 0).view(torch.int32)
        reorder_in_place(words.flatten(0, 1))
        self.replace(layer, side, 0, words)
        if len(self.names) == 3 and (pairs := self.parameter(layer, side, 2)).dtype == torch.uint8:
            # A byte holds the zero points of two rows.
            zeros = torch.stack([pairs & 15, pairs >> 4], 2).flatten(0, 2)
            self.replace(layer, side, 2, pack_zeros(zeros).unflatten(0, (len(pairs), -1)))
        _, *tensors = self.projection(layer, side).weight.operands
        return Int4Weight(*tensors)._exceeds_fp16


class _Fp8(_Quantized):
    format_id = FP8.id
    rounds_activations = True

    def __init__(self, block: list[int] | None, scale_name: str, checkpoint: str) -> None:
        if block is not None and list(block) != [BLOCK, BLOCK]:
            raise UnsupportedError(f"a scale covers {list(block)} weights")
        self.spec = FP8_BY_BLOCK if block else FP8_BY_ROW
        self.names = "weight", scale_name
        self.checkpoint = checkpoint

    def convert(self, layer: Any, side: str) -> bool:
        experts, rows, _ = self.parameter(layer, side, 0).shape
        parts = 2 if side == "w13" else 1
        scales = self.parameter(layer, side, 1).float()
        if scales.dim() < 3:  # One for each of gate, up and down.
            scales = scales.view(experts, parts, 1).repeat_interleave(rows // parts, 1)
        elif self.spec == FP8_BY_BLOCK and rows // parts % BLOCK:
            # A short block ends each part, which one grid over all the experts can't express.
            by_row = scales.unflatten(1, (parts, -1)).repeat_interleave(BLOCK, 2)
            scales = by_row[:, :, : rows // parts].flatten(1, 2)
        self.replace(layer, side, 1, scales.contiguous())
        codes, scales = (self.parameter(layer, side, index).flatten(0, 1) for index in (0, 1))
        return Fp8Weight(codes, scales)._exceeds_fp16


class _RefinedFp8(_Fp8):
    """vLLM has split the blocks until they divide a rank's share of the width. This joins them again.

    A share that starts inside a block gets zeros in front of it, up to that block's start.
    """

    def __init__(self, method: Any) -> None:
        super().__init__(method.weight_block_size, method.weight_scale_name, "fp8_block")
        self.size = method.moe_block_shape[0]
        self.lead = method.moe.tp_rank * method.moe.intermediate_size_per_partition % BLOCK
        if self.lead and method.moe.has_bias:
            raise UnsupportedError("experts with a bias are split inside a block of fp8")

    def as_loaded(self, codes: Tensor, side: str) -> Tensor:
        if side == "w13":
            return codes.unflatten(1, (2, -1))[:, :, self.lead :].flatten(1, 2)
        return codes[..., self.lead :].contiguous()

    def convert(self, layer: Any, side: str) -> bool:
        codes = self.parameter(layer, side, 0).view(torch.uint8)
        scales = self.parameter(layer, side, 1).repeat_interleave(self.size, 1)
        if side == "w13":
            codes, scales = (
                F.pad(each.unflatten(1, (2, -1)), (0, 0, self.lead, 0)).flatten(1, 2) for each in (codes, scales)
            )
        else:
            codes = F.pad(codes, (self.lead, 0))
            scales = F.pad(scales, (self.lead // self.size, 0), "replicate")
        codes = codes.view(CODE_DTYPE)
        scales = scales[..., :: BLOCK // self.size].contiguous()
        self.replace(layer, side, 0, codes)
        self.replace(layer, side, 1, scales)
        return Fp8Weight(codes.flatten(0, 1), scales.flatten(0, 1))._exceeds_fp16


class _Mxfp4(_Quantized):
    format_id = mxfp4.MXFP4.id
    spec = mxfp4.MXFP4_SPEC
    width_multiple = mxfp4.GROUP

    def __init__(self, codes_name: str, checkpoint: str, rounds_activations: bool) -> None:
        self.checkpoint = checkpoint
        self.names = codes_name, "weight_scale"
        self.rounds_activations = rounds_activations

    def convert(self, layer: Any, side: str) -> bool:
        return Mxfp4Weight(*(self.parameter(layer, side, index).flatten(0, 1) for index in (0, 1)))._exceeds_fp16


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
            return _Int4(config.weight_bits, group, ("qweight", "scales", "qzeros"), config.has_zp)
        case "CompressedTensorsWNA16MoEMethod":
            names = "weight_packed", "weight_scale", "weight_zero_point"
            return _Int4(method.num_bits, method.group_size, names, not method.symmetric)
        case "Fp8MoEMethod" if method.weight_scale_refine:
            return _RefinedFp8(method)
        case "Fp8MoEMethod":
            block = method.moe_block_shape
            return _Fp8(block, method.weight_scale_name, "fp8_block" if block else "fp8_tensor")
        case "CompressedTensorsW8A8Fp8MoEMethod":
            block = method.weight_block_size
            return _Fp8(block, "weight_scale", "w8a8_block" if block else "w8a8_channel")
        case "GptOssMxfp4MoEMethod":
            return _Mxfp4("weight", "gpt_oss", getattr(method, "activation_key", None) is not None)
        case name if name in _PACKED_MXFP4:
            # A method that does not say how it rounds its activations rounds them to MXFP4.
            return _Mxfp4("weight_packed", "mxfp4", getattr(method, "activation_key", "mxfp4") is not None)
    raise UnsupportedError(f"the format is {type(method).__name__}'s")
