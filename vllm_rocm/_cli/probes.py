"""A few calls of every kernel family, each with what torch says the answer is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import vllm_rocm
from vllm_rocm import _attention_reference
from vllm_rocm._ops import PRIVATE

Pairs = Iterator[tuple[Tensor, Tensor]]


@dataclass
class Maker:
    """References are worked out on the CPU, so that they hold even where the GPU's libraries are at fault."""

    device: str
    dtype: torch.dtype

    def __call__(self, *shape: int) -> tuple[Tensor, Tensor]:
        values = torch.randn(*shape).to(self.dtype)
        return values.to(self.device, copy=True), values.float()


def dense(make: Maker) -> Pairs:
    for n, m, k in ((1, 8, 8192), (1, 130, 4104), (2, 67, 576), (5, 130, 1032), (16, 100, 2048), (32, 44, 16384)):
        (x, x32), (w, w32) = make(n, k), make(m, k)
        yield vllm_rocm.linear(x, w), x32 @ w32.T


def llmm1(make: Maker) -> Pairs:
    for rows, k in ((2, 200), (4, 4104), (8, 8192), (16, 9000)):
        (x, x32), (w, w32) = make(1, k), make(37, k)
        yield PRIVATE.LLMM1(w, x, rows), x32 @ w32.T


def norms(make: Maker) -> Pairs:
    for rows, width in ((70, 128), (3, 4096), (7, 769), (2, 20000)):
        (x, x32), (z, z32), (w, w32) = make(rows, width), make(rows, width), make(width)
        normed = F.rms_norm(x32, (width,), w32, 1e-6)
        yield vllm_rocm.rms_norm(x, w), normed
        yield vllm_rocm.gated_rms_norm(x, z, w), normed * F.silu(z32)
        yield vllm_rocm.fused_add_rms_norm(x, z, w)[0], F.rms_norm(x32 + z32, (width,), w32, 1e-6)


def int4(make: Maker) -> Pairs:
    for group in (32, 128):
        weight = vllm_rocm.Int4Weight.from_float(make(72, 1024)[1], group)
        values = weight.dequantize().float()
        for x, x32 in (make(n, 1024) for n in (1, 4, 16, 32, 40)):
            yield vllm_rocm.int4_linear(x, weight.to(make.device)), x32 @ values.T


def fp8(make: Maker) -> Pairs:
    for encoding in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        x, w, out = make(3, 2064)[1].to(encoding), make(50, 2064)[1].to(encoding), make(3, 50)[0]
        scale = torch.full((), 0.5, device=make.device)
        PRIVATE.wvSplitKQ(w.to(make.device), x.to(make.device), None, out, scale, scale, 1)
        yield out, x.float() @ w.float().T / 4


def attention(make: Maker) -> Pairs:
    for head, stored in ((64, make.dtype), (128, torch.float8_e4m3fn), (256, make.dtype)):
        (q, q32), (k, k32), (v, v32) = make(41, 4, head), make(400, 2, head), make(400, 2, head)
        slots, blocks = torch.arange(400).flip(0), torch.randperm(25).int()
        on_cpu = [torch.zeros(25, 16, 2, head).to(stored) for _ in range(2)]
        k_cache, v_cache = (cache.to(make.device, copy=True) for cache in on_cpu)
        vllm_rocm.write_kv_cache(k, v, k_cache, v_cache, slots.to(make.device))
        for values, cache in zip((k32, v32), on_cpu, strict=True):
            _attention_reference.store(values, cache, slots, None)
        indices = torch.stack([blocks, blocks.flip(0)]), torch.tensor([0, 40, 41]).int(), torch.tensor([90, 395]).int()
        table, starts, lengths = (t.to(make.device) for t in indices)
        expected = torch.empty_like(q32)
        _attention_reference.attend(
            expected, q32, on_cpu[0], on_cpu[1], *indices, head**-0.5, True, 0, 0.0, None, None, None
        )
        yield vllm_rocm.paged_attention(q, k_cache, v_cache, table, starts, lengths, 40, 395), expected


FAMILIES: dict[str, Callable[[Maker], Pairs]] = {
    probe.__name__: probe for probe in (dense, llmm1, norms, int4, fp8, attention)
}
