"""Lets an MXFP4 weight share a launch with weights of other types.

MXFP4 has kernels of its own, and all the other types share theirs. NVFP4 is one of those, with the same codes.
"""

import torch

from vllm_rocm._weights.block.weight import BlockWeight
from vllm_rocm._weights.spec import choices

NVFP4_SPEC = choices()["nvfp4"]

_EXPONENT_BIAS = 127
# The powers of two that e4m3 holds.
_TOP = 8
_BOTTOM = -9
_LEAST_FACTOR = -100  # Far from fp32's subnormals.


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
