"""Random weights, as each kind of checkpoint stores them."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization import get_quantization_config

from vllm_rocm._vllm.linear import awq
from vllm_rocm._weights import fp8
from vllm_rocm._weights.mxfp4 import MXFP4_SPEC
from vllm_rocm._weights.nibbles import IN_ORDER, pack, pack_zeros

_SCALE = 1 / 16  # It keeps the sums of a layer of experts well inside fp16's range.


class Weight(NamedTuple):
    tensors: dict[str, Tensor]  # By their names in the checkpoint.
    values: Tensor  # [m, k], in fp32.


class Checkpoint(NamedTuple):
    settings: dict[str, Any] | None  # Its `quantization_config`.
    weight: Callable[[int, int, torch.dtype], Weight]  # From m, k and the model's dtype.

    def quantization(self) -> Any:
        if self.settings is None:
            return None
        name = self.settings["quant_method"]
        name = f"auto_{name}" if name in ("awq", "gptq") else name  # As vLLM renames them when it reads a checkpoint.
        return get_quantization_config(name).from_config(copy.deepcopy(self.settings))


def _gptq_tensors(codes: Tensor, scales: Tensor, zeros: Tensor) -> dict[str, Tensor]:
    qweight = pack(codes, IN_ORDER).T.contiguous()
    return {"qweight": qweight, "scales": scales.T.contiguous(), "qzeros": pack(zeros.T - 1, IN_ORDER)}


def _compressed_tensors(codes: Tensor, scales: Tensor, zeros: Tensor) -> dict[str, Tensor]:
    tensors = {"weight_packed": pack(codes, IN_ORDER), "weight_scale": scales}
    return tensors if bool((zeros == 8).all()) else tensors | {"weight_zero_point": pack_zeros(zeros)}


def _dense(m: int, k: int, dtype: torch.dtype) -> Weight:
    weight = (torch.randn(m, k) * _SCALE).to(dtype)
    return Weight({"weight": weight}, weight.float())


def _int4(
    stored: Callable[..., dict[str, Tensor]], group: int, has_zeros: bool, m: int, k: int, dtype: torch.dtype
) -> Weight:
    codes = torch.randint(16, (m, k))
    scales = ((1 + torch.rand(m, k // group)) * _SCALE / 8).to(dtype)
    zeros = torch.randint(16, scales.shape) if has_zeros else torch.full(scales.shape, 8)
    values = (codes.unflatten(1, (-1, group)) - zeros[..., None]) * scales[..., None].float()
    return Weight(stored(codes, scales, zeros), values.flatten(1))


def _fp8(cover: str, scale_name: str, m: int, k: int, dtype: torch.dtype) -> Weight:
    codes = torch.randn(m, k).to(fp8.CODE_DTYPE)
    shape = {"tensor": (1, 1), "channel": (m, 1), "block": (fp8.blocks(m), fp8.blocks(k))}[cover]
    scales = (1 + torch.rand(shape)) * _SCALE
    values = fp8.Fp8Weight(codes, scales).dequantize()
    return Weight({"weight": codes, scale_name: scales[0] if cover == "tensor" else scales}, values)


def _mxfp4(m: int, k: int, dtype: torch.dtype) -> Weight:
    weight = MXFP4_SPEC.random_rows(m, k, dtype)
    weight.scales.sub_(4)
    return Weight({"weight_packed": weight.codes, "weight_scale": weight.scales}, weight.decode())


def _compressed(layout: str, weights: dict[str, Any], activations: dict[str, Any] | None = None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": group}}


def _compressed_int4(has_zeros: bool) -> Checkpoint:
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": not has_zeros}
    weight = functools.partial(_int4, _compressed_tensors, 32, has_zeros)
    return Checkpoint(_compressed("pack-quantized", weights), weight)


def _awq(group: int) -> Checkpoint:
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    return Checkpoint(settings, functools.partial(_int4, awq.stored, group, True))


def _compressed_fp8(cover: str, activations: dict[str, Any] | None = None) -> Checkpoint:
    floats = {"num_bits": 8, "type": "float"}
    weights = floats | {"strategy": cover, "block_structure": [fp8.BLOCK] * 2 if cover == "block" else None}
    settings = _compressed("float-quantized", weights, activations and floats | activations | {"dynamic": True})
    return Checkpoint(settings, functools.partial(_fp8, cover, "weight_scale"))


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}

CHECKPOINTS = {
    "dense": Checkpoint(None, _dense),
    "gptq": Checkpoint(_GPTQ, functools.partial(_int4, _gptq_tensors, 32, False)),
    "awq": _awq(32),
    "awq_small_groups": _awq(16),  # vLLM offers these no choice of kernel.
    "int4": _compressed_int4(has_zeros=False),
    "int4_with_zeros": _compressed_int4(has_zeros=True),
    "fp8_tensor": Checkpoint(_FP8, functools.partial(_fp8, "tensor", "weight_scale")),
    "fp8_block": Checkpoint(
        _FP8 | {"weight_block_size": [fp8.BLOCK] * 2}, functools.partial(_fp8, "block", "weight_scale_inv")
    ),
    "w8a8_channel": _compressed_fp8("channel", {"strategy": "token"}),
    "w8a8_block": _compressed_fp8("block", {"strategy": "group", "group_size": fp8.BLOCK}),
    **{f"w8a16_{cover}": _compressed_fp8(cover) for cover in ("tensor", "channel", "block")},
    "mxfp4": Checkpoint(_compressed("mxfp4-pack-quantized", _MXFP4), _mxfp4),
    "gpt_oss": Checkpoint({"quant_method": "gpt_oss_mxfp4"}, _mxfp4),
}
