"""Random blocks of GGUF's types. The `gguf` package, which owns the format, says what they stand for."""

import gguf
import numpy as np
import torch

# Where a block has its fp16 scales.
_HALVES = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
}


def block_columns(type):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]][0]


def random_blocks(type, m, k, scales=(2e-3, 1e-3, -1.5e-3, 7e-4)):
    """Every bit is random, but each block's own scales are among `scales`."""
    columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    blocks = torch.randint(256, (m, k // columns, size), dtype=torch.uint8)

    def halves():
        return torch.tensor(scales, dtype=torch.float16)[torch.randint(len(scales), (*blocks.shape[:2], 1))].view(
            torch.uint8
        )

    if type == "MXFP4":
        blocks[..., 0] = torch.randint(118, 124, blocks.shape[:2])
    elif type == "IQ1_M":
        data = halves()
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | torch.stack([data << 4, data & 240], -1).flatten(-2)
    else:
        for at in _HALVES.get(type, (0,)):
            blocks[..., at : at + 2] = halves()
    return blocks.flatten(1)


def values_of(blocks, type):
    values = gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[type])
    return torch.from_numpy(np.ascontiguousarray(values)).to(blocks.device)
