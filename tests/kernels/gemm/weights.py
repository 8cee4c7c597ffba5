"""Weights of every format with their exact values, worked out from each format's description."""

from dataclasses import dataclass

import torch

from tests.int4_formats import Quantized
from tests.support import PRIVATE
from vllm_rocm import BlockWeight, Fp8Weight, Int4Weight, Mxfp4Weight, _plan
from vllm_rocm._ops.gemm.weight_layout import WeightLayout
from vllm_rocm._weights.block.rows import TwoLevelRows, as_bytes
from vllm_rocm._weights.block.types import TYPES_BY_NAME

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


def _picked(values, *shape):
    return torch.tensor(values, dtype=torch.float32)[torch.randint(len(values), shape)]


def _small_two_level(type, m, k, group):
    """Its scales are powers of two, so each value is exact in bf16. tests/weights holds `dequantize` to GGUF's."""
    codes = torch.randint(1 << type.bits, (m, k), dtype=torch.uint8)
    unit = 2.0 ** -(type.largest_code.bit_length() - 2) / type.unit
    if type.has_free_groups:
        zeros = torch.randint(1 << type.bits, (m, k // group), dtype=torch.uint8)
        return BlockWeight.from_integers(codes, type.bits, _picked([unit, -unit, 2 * unit], *zeros.shape), zeros)
    chunks = m, k // 32
    entries = {
        "HALF": lambda: as_bytes(_picked([256, -512, 1024], *chunks).half()),
        "HALF_AND_OFFSET": lambda: as_bytes(_picked([256, -512, 1024], *chunks, 2).half()).flatten(2),
        "BYTE": lambda: _picked([126, 128, 129, 132], *chunks, 1).byte(),
        "TWO_BYTES": lambda: _picked([126, 128, 129, 132], *chunks, 2).byte(),
        "BYTE_AND_MIN": lambda: torch.cat([_picked([0, 1, 2, 4], *chunks, 1), _picked(range(8), *chunks, 1)], 2).byte(),
        "NIBBLES_AND_MINS": lambda: _picked(range(256), *chunks, 2).byte() & 0x77,
        "TWO_E4M3": lambda: as_bytes(_picked([16, 32, 64], *chunks, 2).to(torch.float8_e4m3fn)).flatten(2),
    }[type.entry]()
    if type.has_half_blocks:
        count = 1 if k % 128 else k // (128 if k % 256 else 256)
        blocks = as_bytes(_picked([unit / 2, -unit / 4], m, count, type.block_bytes // 2).half()).flatten(2)
    else:
        blocks = as_bytes(_picked([unit / 512, unit / 1024], m, 1))
    return BlockWeight._from_rows(TwoLevelRows(type.id, codes, entries, blocks))


def small(name, m, k, device):
    """Values are small multiples of a power of two, so that sums with small integers are exact."""
    if name == "mxfp4":
        return mxfp4(torch.randint(16, (m, k), device=device), torch.randint(126, 129, (m, k // 32), device=device))
    if type := TYPES_BY_NAME.get(name.split()[0]):
        module = _small_two_level(type, m, k, int(name.partition(" ")[2] or 32)).to(device)
        return Known(module, module.dequantize().double())
    if name.startswith("int4"):
        return int4(Quantized.random(m, k, int(name.split()[1]), torch.float16, device))
    blocks = -(-k // 128)
    shapes = (1, 1), (m, 1), (-(-m // 128), blocks), (m, blocks)
    scales = 2.0 ** torch.randint(-2, 2, shapes[FP8_LAYOUTS.index(name)], device=device)
    return fp8(torch.randint(-7, 8, (m, k), device=device).float().to(torch.float8_e4m3fn), scales)
