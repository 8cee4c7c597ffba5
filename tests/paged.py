"""A paged batch whose unused slots hold NaN, and attention over it in fp64, a sequence at a time."""

import itertools

import torch

import vllm_rocm
from tests.support import OPS, launching


class Batch:
    def __init__(
        self, backend, lengths, heads=(4, 2), head=256, dtype=torch.bfloat16, block=16, kv_dtype=None, value_head=0
    ):
        """`lengths` has a (queries, keys) pair for each sequence. Fill `q`, `k` and `v` as needed, then `run`."""
        self.device = backend.device
        self.lengths = lengths
        self.block = block
        self.kv_dtype = kv_dtype or dtype
        self.q = backend.randn(sum(queries for queries, _ in lengths), heads[0], head, dtype=dtype)
        self.k, self.v = (
            [backend.randn(keys, heads[1], size, dtype=self.kv_dtype) for _, keys in lengths]
            for size in (head, value_head or head)
        )
        self.starts = [0, *itertools.accumulate(queries for queries, _ in lengths)]

    def tensors(self, filler=torch.nan, spare=-1, hidden=0):
        """The positional arguments. The first `hidden` keys of each sequence hold the filler too."""
        needs = [-(-keys // self.block) for _, keys in self.lengths]
        free = torch.randperm(sum(needs) + 2)
        table = torch.full((len(needs), max(needs) + 2), spare, dtype=torch.int32)
        caches = [
            torch.full((len(free), self.block, *each[0].shape[1:]), filler, device=self.device)
            for each in (self.k, self.v)
        ]
        for s, need in enumerate(needs):
            table[s, :need] = free[:need]
            free = free[need:]
            keys = torch.arange(hidden, self.lengths[s][1])
            for cache, values in zip(caches, (self.k[s], self.v[s]), strict=True):
                cache[table[s, keys // self.block].long(), keys % self.block] = values[hidden:].float()
        integers = (
            torch.as_tensor(t, dtype=torch.int32).to(self.device)
            for t in (table, self.starts, [k for _, k in self.lengths])
        )
        return [
            self.q,
            *(cache.to(self.kv_dtype) for cache in caches),
            *integers,
            *map(max, zip(*self.lengths, strict=True)),
        ]

    def run(self, tensors=None, **options):
        with launching("prefill_attention", "decode_attention") as self.launches:
            return vllm_rocm.paged_attention(*(tensors or self.tensors()), **options)

    def run_within(self, lds_limit, tensors=None):
        out = self.q.new_empty(*self.q.shape[:2], self.v[0].shape[2])
        with launching("prefill_attention") as self.launches:
            OPS.paged_flash_attention(
                out, *(tensors or self.tensors()), self.q.shape[2] ** -0.5, True, 0, 0.0, None, None, None, lds_limit
            )
        return out

    def exact(
        self, scale=None, causal=True, window=None, softcap=None, sinks=None, k_scale=1, v_scale=1, dtype=torch.float64
    ):
        out = torch.zeros(*self.q.shape[:2], self.v[0].shape[2], dtype=dtype, device=self.device)
        for (queries, keys), start, k, v in zip(self.lengths, self.starts, self.k, self.v, strict=False):
            distance = torch.arange(keys - queries, keys, device=self.device)[:, None] - torch.arange(
                keys, device=self.device
            )
            hidden = (distance < 0) & causal if window is None else (distance < 0) | (distance >= window)
            for h in range(out.shape[1] if keys else 0):
                kv = h // (out.shape[1] // k.shape[1])
                scores = self.q[start : start + queries, h].to(dtype) @ k[:, kv].to(dtype).T * k_scale
                scores = scores * (self.q.shape[2] ** -0.5 if scale is None else scale)
                scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(hidden, -torch.inf)
                total = scores.logsumexp(-1, keepdim=True)
                total = total if sinks is None else torch.logaddexp(total, sinks[h].to(dtype))
                out[start : start + queries, h] = (scores - total).exp().nan_to_num(0) @ v[:, kv].to(dtype) * v_scale
        return out


def assert_attends(got, exact):
    """In bf16: 1.6e-2 in any element, and 1e-2 in each row's L2 norm. fp16 has three more bits."""
    factor = 1 if got.dtype == torch.bfloat16 else 1 / 8
    error = got.to(exact.dtype) - exact
    assert (error.abs() <= 1.6e-2 * factor * (exact.abs() / 4).clamp(min=1)).all()
    assert (error.norm(dim=-1) <= 1e-2 * factor * exact.norm(dim=-1)).all()
