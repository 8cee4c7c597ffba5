"""`paged_attention` against SDPA on contiguous tensors, and against the rate at which a cache can be read."""

from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common import MB, check, check_op, randn, table
from vllm_rocm import paged_attention
from vllm_rocm._ops.attention.rope import ROPE_ATTENTION, random_angles
from vllm_rocm._ops.core.counters import new_counters
from vllm_rocm._ops.core.definition import Arguments
from vllm_rocm._runtime.timing import copies_for, microseconds, read_limit

# Sequences, keys in each, query heads, KV heads, head size.
DECODES = (
    (1, 1024, 32, 8, 128),
    (8, 1024, 32, 8, 128),
    (1, 32768, 16, 2, 256),
    (1, 131072, 16, 2, 256),
    (32, 1024, 16, 2, 256),
    (32, 4096, 16, 2, 256),
    (1, 16384, 32, 8, 128),
    (1, 65536, 32, 8, 128),
    (32, 512, 32, 8, 128),
    (32, 4096, 32, 8, 128),
    (32, 2048, 32, 8, 64),
    (32, 1024, 32, 32, 96),
    (32, 1024, 32, 32, 128),
    (32, 2048, 16, 2, 512),
)
STEPS = (
    (1, 256, 32, 8, 128),
    (1, 1024, 32, 8, 128),
    (8, 1024, 32, 8, 128),
    (1, 16384, 32, 8, 128),
    (1, 1024, 32, 4, 128),
    (1, 1024, 24, 4, 256),
    (8, 1024, 24, 4, 256),
)
# Sequences, keys in each, and heads.
LATENT_DECODES = ((1, 262144, 16), (8, 32768, 16), (32, 8192, 16), (128, 4096, 16), (32, 8192, 128), (1, 1024, 128))
LATENT_KEY = 576
LATENT_VALUE = 512


def paged(q: Tensor, k: Tensor, v: Tensor, block: int) -> list[Any]:
    """From [sequences, tokens, heads, head size] to `paged_attention`'s arguments, with the blocks shuffled."""
    sequences, keys = k.shape[:2]
    places = torch.randperm(sequences * keys // block, device="cuda")
    caches = [t.view(-1, block, *t.shape[2:])[places.argsort()] for t in (k, v)]
    starts = torch.arange(sequences + 1, device="cuda", dtype=torch.int32) * q.shape[1]
    lengths = torch.full((sequences,), keys, device="cuda", dtype=torch.int32)
    return [q.flatten(0, 1), *caches, places.int().view(sequences, -1), starts, lengths, q.shape[1], keys]


def sdpa(tensors: tuple[Tensor, ...]) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in tensors)
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True).transpose(1, 2)


def prefill(head: int) -> None:
    rows: list[list[object]] = []
    ratios = []
    for tokens in (4096, 8192):
        count = copies_for(tokens * 20 * head * 2)
        sets = [tuple(randn(1, tokens, heads, head) for heads in (16, 2, 2)) for _ in range(count)]
        rates = []
        for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
            with sdpa_kernel(backend):
                rates.append(2 * 16 * tokens**2 * head / microseconds(sdpa, sets, 7) / 1e6)
        for block in (16, 64):
            calls = [paged(q, k, v, block) for q, k, v in sets]
            check(paged_attention(*calls[0]), sdpa(sets[0])[0])
            ours = 2 * 16 * tokens**2 * head / microseconds(lambda call: paged_attention(*call), calls, 7) / 1e6
            ratios.append(ours / rates[0])
            rows.append([tokens, block, *(round(rate) for rate in (ours, *rates)), f"{ratios[-1]:.2f}x"])
    rows.append(["geometric mean", "", "", "", "", f"{geometric_mean(ratios):.3f}x"])
    header = ["tokens", "block", "ours", "SDPA flash", "cuDNN", "over flash"]
    table(f"Causal prefill, bf16, 16/2 heads of {head}, TFLOP/s", header, rows)


def decode_row(sequences: int, keys: int, q_heads: int, kv_heads: int, head: int) -> list[object]:
    q = randn(sequences, 1, q_heads, head)
    (k, v) = randn(2, sequences, keys, kv_heads, head)
    nbytes = 2 * k.nbytes
    calls = [paged(q, k, v, 16) for _ in range(copies_for(nbytes))]
    check(paged_attention(*calls[0]), sdpa((q, k, v))[:, 0], 1e-2)
    ours = microseconds(lambda call: paged_attention(*call), calls)
    limit = read_limit([torch.stack((k, v)) for _ in calls])
    return [
        f"{sequences} x {keys}",
        f"{q_heads}/{kv_heads} x {head}",
        round(nbytes / MB),
        limit,
        ours,
        f"{limit / ours:.1%}",
    ]


def step_row(sequences: int, keys: int, q_heads: int, kv_heads: int, head: int) -> list[object]:
    """With norms and RoPE, on the fused decoder's layout. Without counters, the merge is always a launch."""
    k, v = randn(2, sequences, keys, kv_heads, head)
    calls = [paged(randn(sequences, 1, q_heads, head), k, v, 1) for _ in range(copies_for(2 * k.nbytes))]
    new = *randn(2, sequences, kv_heads, head), None, random_angles(sequences, head).cuda(), False
    norms = randn(head), randn(head), 1e-6, 0.0

    def steps(counters: Tensor) -> list[Arguments]:
        options = head**-0.5, 0, 0.0, None, counters, None, True, False, None, None, None
        return [
            (q, *new, *norms, k_cache, v_cache, table, table[:, -1].contiguous(), lengths, *options)
            for q, k_cache, v_cache, table, _, lengths, *_ in calls
        ]

    times = [microseconds(lambda call: paged_attention(*call), calls)]
    for counters in (new_counters("cuda")[:0], new_counters("cuda")):
        arguments = steps(counters)
        check_op(ROPE_ATTENTION, *arguments[0], tolerance=1e-2)
        times.append(microseconds(lambda step: ROPE_ATTENTION(*step), arguments))
    return [f"{sequences} x {keys}", f"{q_heads}/{kv_heads} x {head}", *times]


def latent_row(sequences: int, keys: int, heads: int) -> list[object]:
    def attend(call: list[Any]) -> Tensor:
        q, k, _, *rest = call
        return paged_attention(q, k, k[..., :LATENT_VALUE], *rest)

    q = randn(sequences, 1, heads, LATENT_KEY)
    k = randn(sequences, keys, 1, LATENT_KEY)
    calls = [paged(q, k, k[..., :8], 16) for _ in range(copies_for(k.nbytes))]
    weights = (q[:, 0].float() @ k[:, :, 0].float().mT * LATENT_KEY**-0.5).softmax(-1)
    check(attend(calls[0]), weights @ k[:, :, 0, :LATENT_VALUE].float(), 1e-2)
    ours = microseconds(attend, calls)
    limit = read_limit([call[1] for call in calls])
    return [f"{sequences} x {keys}", heads, round(k.nbytes / MB), limit, ours, f"{limit / ours:.1%}"]


def main() -> None:
    prefill(256)
    prefill(128)
    header = ["sequences x keys", "heads", "cache, MB", "read", "ours", "of limit"]
    table("Decode, bf16, blocks of 16, microseconds", header, [decode_row(*case) for case in DECODES])
    table("Latent decode, likewise", header, [latent_row(*case) for case in LATENT_DECODES])
    header = ["sequences x keys", "heads", "attention alone", "with norms, RoPE and cache write", "and with counters"]
    table("A step of the fused decoder, microseconds", header, [step_row(*case) for case in STEPS])
