"""Lets an MXFP4 tensor share a launch with tensors of other types.

MXFP4 has kernels of its own, and all the other types share theirs. NVFP4 is one of those, with the same codes.
"""

import re
from collections.abc import Iterable

import torch

from vllm_rocm._transformers.gguf.files import FLOAT_TYPES
from vllm_rocm._transformers.gguf.header import FileTensor
from vllm_rocm._weights.block.weight import BlockWeight
from vllm_rocm._weights.spec import choices

NVFP4_SPEC = choices()["nvfp4"]

# Within a layer, one launch multiplies the tensors that one of these matches.
_LAUNCHES = (
    r"attn_(q|k|v|qkv|gate|q_a|kv_a_mqa)|ssm_(alpha|beta|ba)",
    r"ffn_(gate|up)",
    r"ffn_(gate|up)_exps",
    r"ffn_(gate|up)_shexp",
)
_EXPONENT_BIAS = 127
# The powers of two that e4m3 holds.
_TOP = 8
_BOTTOM = -9
_LEAST_FACTOR = -100  # Far from fp32's subnormals.


def mxfp4_beside_others(tensors: Iterable[FileTensor]) -> set[str]:
    """The names of the MXFP4 tensors whose launch also has another quantized type."""
    launches = {tensor: _launch_of(tensor.name) for tensor in tensors if tensor.type not in FLOAT_TYPES}
    others = {launch for tensor, launch in launches.items() if tensor.type != "MXFP4"}
    return {tensor.name for tensor, launch in launches.items() if tensor.type == "MXFP4" and launch in others}


def _launch_of(name: str) -> str:
    for index, pattern in enumerate(_LAUNCHES):
        if match := re.fullmatch(rf"(blk\.\d+)\.(?:{pattern})\.weight", name):
            return f"{match[1]}.{index}"
    return name


def as_nvfp4(weight: BlockWeight) -> BlockWeight:
    """The same values as an MXFP4 weight. It is returned as it is where a row's scales are too far apart for e4m3."""
    rows = weight._packed().row_major()
    is_zeros = ~(rows.codes & 0x77).unflatten(1, (rows.scales.shape[1], -1)).bool().any(-1)
    exponents = (rows.scales.int() - _EXPONENT_BIAS).masked_fill(is_zeros, -_EXPONENT_BIAS)
    factors = (exponents.amax(1, keepdim=True) - _TOP).clamp(min=_LEAST_FACTOR)
    relative = (exponents - factors).masked_fill(is_zeros, 0)
    if rows.order is not None or relative.min() < _BOTTOM:
        return weight
    scales = _power_of_two(relative).to(torch.float8_e4m3fn).repeat_interleave(2, 1)
    return BlockWeight.from_nvfp4(rows.codes, scales, _power_of_two(factors))


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """From its bits, since a GPU's exp2 need not be exact."""
    return ((exponents + _EXPONENT_BIAS) << 23).view(torch.float32)
