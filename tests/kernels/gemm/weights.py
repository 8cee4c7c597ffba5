"""Weights of every format with their exact values, worked out from each format's description."""

from dataclasses import dataclass

import torch

from tests.int4_formats import Quantized
from tests.support import PRIVATE
from vllm_rocm import Fp8Weight, Int4Weight, Mxfp4Weight, _plan
from vllm_rocm._ops.gemm.weight_layout import WeightLayout

E2M1 = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
FP8_LAYOUTS = ("fp8 tensor", "fp8 channel", "fp8 block", "fp8 group")


@dataclass
class Known:
    module: torch.nn.Module
    values: torch.Tensor  # fp64

    @property
    def raw(self):
        """The packing, the tiles and the rows."""
        return self.module._packed().operands

    def dequantized(self, dtype):
        packing, tiles, _ = self.raw
        out = torch.full(self.values.shape, torch.nan, dtype=dtype, device=tiles.device)
        PRIVATE.dequantize(out, packing, tiles)
        return out

    def plans(self, arch, dtype, n, **changes):
        """The default first. `changes` gives the plans of a weight of another size."""
        layout = WeightLayout.of(self.module._packed())._replace(**changes)
        return _plan.gemm_plans(arch, layout.problem(layout.traits.product_op, dtype, n))


def fp8(codes, scales):
    rows, columns = torch.meshgrid(*(torch.arange(size, device=codes.device) for size in codes.shape), indexing="ij")
    scale_rows = rows if len(scales) == len(codes) else rows // 128 % len(scales)
    spread = scales[scale_rows, columns // 128 % scales.shape[1]]
    return Known(Fp8Weight(codes, scales), codes.float().double() * spread)


def mxfp4(nibbles, exponents):
    codes = (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)
    values = torch.tensor(E2M1, dtype=torch.float64, device=codes.device)[nibbles]
    scales = torch.tensor([2.0 ** (e - 127) for e in range(256)], dtype=torch.float64, device=codes.device)[exponents]
    return Known(Mxfp4Weight(codes, exponents.to(torch.uint8)), values * scales.repeat_interleave(32, 1))


def int4(quantized):
    return Known(Int4Weight.from_compressed_tensors(*quantized.compressed_tensors()), quantized.dense())


def small(name, m, k, device):
    """Values are small multiples of 1/4, so that sums with small integers are exact."""
    if name == "mxfp4":
        return mxfp4(torch.randint(16, (m, k), device=device), torch.randint(126, 129, (m, k // 32), device=device))
    if name.startswith("int4"):
        return int4(Quantized.random(m, k, int(name.split()[1]), torch.float16, device))
    blocks = -(-k // 128)
    shapes = (1, 1), (m, 1), (-(-m // 128), blocks), (m, blocks)
    scales = 2.0 ** torch.randint(-2, 2, shapes[FP8_LAYOUTS.index(name)], device=device)
    return fp8(torch.randint(-7, 8, (m, k), device=device).float().to(torch.float8_e4m3fn), scales)
