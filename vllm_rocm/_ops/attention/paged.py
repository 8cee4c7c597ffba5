"""Paged attention."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_rocm import _plan
from vllm_rocm._ops.attention import reference
from vllm_rocm._ops.attention.kv_cache import (
    CacheSignature,
    cache_layout,
    cache_signature,
    check_caches,
    check_scales,
    check_tensor,
    kernel_scale,
    random_caches,
    scale_on_device,
)
from vllm_rocm._ops.core.definition import Arguments, Decision, LayerCall, Op, register, to_torch
from vllm_rocm._ops.core.layers import AttentionLayer, Layer
from vllm_rocm._ops.core.layout import aligned_copy, as_int32, row_alignment, with_aligned_rows
from vllm_rocm._ops.core.raw import PRIVATE, RawOp
from vllm_rocm._pickles import pickled_as
from vllm_rocm._runtime.cards import Card, find_arch
from vllm_rocm._runtime.dtypes import HALVES, random
from vllm_rocm._runtime.errors import ArgumentError
from vllm_rocm._runtime.trace import Route

_KERNELS = Decision(Route("paged_flash_attention", "prefill and decode in one call"))
_paged_flash_attention = PRIVATE.paged_flash_attention.default


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes attention over a paged cache, for S packed sequences that may mix prefill and decode.

    Args:
        q: `[tokens, heads, head size]`. The kernels take float16 and bfloat16, and multiples of 8 up to 576.
        k_cache: `[blocks, block size, KV heads, head size]`. The kernels take q's dtype or e4m3.
        v_cache: Like `k_cache`. Its head size may be smaller, and the kernels take up to 512. It may be a view of
            `k_cache`, as in latent attention.
        block_table: `[S, max blocks]` integers, the blocks of each sequence in order.
        cu_seqlens_q: `[S + 1]` integers, the first token of each sequence and then their total.
        seq_lens: `[S]` integers, the keys of each sequence. They count the new tokens, which are already cached.
        max_seqlen_q: A true upper bound on the queries of a sequence.
        max_seqlen_k: An upper bound on its keys. It affects only speed.
        scale: Multiplies the scores. The default is `head size ** -0.5`.
        causal: Whether a query sees only the keys up to its own position.
        window: A key is visible when `0 <= query position - key position < window`.
        softcap: A scaled score s becomes `softcap * tanh(s / softcap)`.
        sinks: `[heads]`, one more logit in each softmax.
        k_scale: For an fp8 cache, whose values mean `stored * k_scale`. A float, or a scalar on the device.
        v_scale: The same for `v_cache`.
        out: Where to write the result. It may be `q`.

    Returns:
        `[tokens, heads, the values' head size]`. A row that sees no key is zero.

    Raises:
        ValueError: if a shape, dtype, device or number does not fit. It is a RuntimeError too.
    """
    name = "paged_attention"
    if q.dim() != 3 or q.shape[2] == 0:
        raise ArgumentError(f"{name}: q has shape {list(q.shape)}; expected [tokens, heads, head size]")
    if window is not None and window < 1:
        raise ArgumentError(f"{name}: window is {window}; expected a positive count, or None")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ArgumentError(f"{name}: softcap is {softcap}; expected a positive number, or None")

    out = q.new_empty(*q.shape[:2], *v_cache.shape[-1:]) if out is None else out
    PAGED_ATTENTION(
        *(out, q, k_cache, v_cache, block_table, cu_seqlens_q, seq_lens, max_seqlen_q, max_seqlen_k),
        *(q.shape[2] ** -0.5 if scale is None else scale, causal, window or 0, softcap or 0.0, sinks),
        *(scale_on_device(k_scale, q), scale_on_device(v_scale, q)),
    )
    return out


@pickled_as("AttentionPlan")
@dataclass(frozen=True)
class AttentionPlan:
    """A prefill workgroup, in which `rows` query heads of tokens meet `keys` keys at a time."""

    kernel: str
    rows: int
    keys: int
    k_buffers: int
    threads: int
    lds_bytes: int


def plan_attention(
    arch: str, head_dim: int, dtype: torch.dtype, kv_dtype: torch.dtype | None = None, lds_limit: int | None = None
) -> AttentionPlan:
    """Gives the fastest prefill plan that fits in LDS. It needs no GPU.

    Args:
        arch: A name such as "gfx942".
        head_dim: The head size of the keys.
        dtype: That of the queries.
        kv_dtype: That of the cache, if it is not `dtype`.
        lds_limit: The bytes of LDS that a workgroup may use. The default is all that the arch has.

    Returns:
        A plan with the fields `kernel`, `rows`, `keys`, `k_buffers`, `threads` and `lds_bytes`.

    Raises:
        ValueError: if the arch is unknown, no kernel takes the head size or the dtypes, or no plan fits.
    """
    cache_dtype = kv_dtype or dtype
    if reason := _unsupported(
        dtype, _plan.CacheLayout(cache_dtype, 1, 1, 1, head_dim, min(head_dim, _plan.MAX_VALUE_HEAD))
    ):
        raise ValueError(f"plan_attention: {reason}")
    found = find_arch(arch)
    limit = found.lds_bytes if lds_limit is None else operator.index(lds_limit)
    tile = _plan.fit_prefill(found, head_dim, limit)
    kernel = _plan.prefill_kernel(dtype, cache_dtype, head_dim, tile.keys)
    return AttentionPlan(kernel, tile.rows, tile.keys, tile.k_buffers, tile.waves * found.wave, tile.lds_bytes)


def kernels_read(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> bool:
    """Whether the kernels can attend over these two caches of one dtype, for queries of q's dtype."""
    return not _unsupported(q.dtype, cache_layout(cache_signature(k_cache, v_cache)))


def _unsupported(dtype: torch.dtype, cache: _plan.CacheLayout) -> str | None:
    """Asks about the smallest batch, so that only the dtypes and the caches matter."""
    return _plan.attention_unsupported(_plan.AttentionProblem(dtype, cache, 1, 1, 1, 1, 1, 1))


def _problem(
    dtype: torch.dtype,
    q_shape: torch.Size,
    table_shape: torch.Size,
    caches: CacheSignature,
    softcap: float,
    *bounds: int,
) -> _plan.AttentionProblem:
    """`bounds` are max_seqlen_q, max_seqlen_k, the window and the counters. They change only the plan."""
    max_queries, max_keys, window, counters = bounds or (1, 1, 0, 0)
    tokens, heads, _ = q_shape
    sequences, table_blocks = table_shape
    cache = cache_layout(caches)
    return _plan.AttentionProblem(
        dtype, cache, heads, sequences, tokens, max_queries, max_keys, table_blocks, window, softcap, counters
    )


@functools.lru_cache(maxsize=4096)
def _decide(
    dtype: torch.dtype, q_shape: torch.Size, table_shape: torch.Size, caches: CacheSignature, softcap: float
) -> Decision:
    if len(q_shape) != 3 or q_shape[1] == 0 or len(table_shape) != 2:
        return to_torch("q or the block table has the wrong shape")
    reason = _plan.attention_unsupported(_problem(dtype, q_shape, table_shape, caches, softcap))
    return to_torch(reason) if reason else _KERNELS


class PagedAttention(Op):
    name = "paged_attention"
    category = "attention"
    mutates = ("out",)
    raw_ops = (RawOp("paged_flash_attention"),)
    reference = staticmethod(reference.attend)

    def route(self, card: Card, out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> Decision:
        table, *_, softcap, _, k_scale, v_scale = rest
        if out.dtype != q.dtype:
            return to_torch("out has another dtype than q")
        return _decide(q.dtype, q.shape, table.shape, cache_signature(k_cache, v_cache, k_scale, v_scale), softcap)

    def validate(self, out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> None:
        block_table, cu_seqlens_q, seq_lens, max_seqlen_q, max_seqlen_k, scale, *_, sinks, k_scale, v_scale = rest
        name = self.name
        check_caches(name, "q", q, k_cache, v_cache)
        check_scales(name, k_cache, v_cache, k_scale, v_scale)
        tokens, heads, _ = q.shape
        if heads == 0 or heads % k_cache.shape[2]:
            raise ArgumentError(f"{name}: q has {heads} heads; expected a multiple of the caches' {k_cache.shape[2]}")
        if not q.is_floating_point():
            raise ArgumentError(f"{name}: q is {q.dtype} {list(q.shape)}; expected heads of floats")
        if block_table.dim() != 2:
            raise ArgumentError(
                f"{name}: block_table has shape {list(block_table.shape)}; expected [sequences, blocks]"
            )
        sequences = len(block_table)
        check_tensor(name, "block_table", block_table, block_table.shape, q, integers=True)
        check_tensor(name, "cu_seqlens_q", cu_seqlens_q, (sequences + 1,), q, integers=True)
        check_tensor(name, "seq_lens", seq_lens, (sequences,), q, integers=True)
        if sinks is not None:
            check_tensor(name, "sinks", sinks, (heads,), q)
        check_tensor(name, "out", out, (tokens, heads, v_cache.shape[3]), q, floats=True)
        if max_seqlen_q < 0 or (max_seqlen_q == 0 and tokens > 0 and sequences > 0):
            raise ArgumentError(f"{name}: max_seqlen_q is {max_seqlen_q}; expected the most queries in a sequence")
        if max_seqlen_k < 0:
            raise ArgumentError(f"{name}: max_seqlen_k is {max_seqlen_k}; expected the most keys in a sequence")
        if not -math.inf < scale < math.inf:
            raise ArgumentError(f"{name}: scale is {scale}; expected a finite number")

    def launch(self, decision: Decision, *arguments: Any) -> None:
        self.launch_through(lambda *ready: _paged_flash_attention(*ready, 0), *arguments)

    def launch_through(
        self, raw_op: Callable[..., None], out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any
    ) -> None:
        table, starts, lengths, *options, sinks, k_scale, v_scale = rest
        q = with_aligned_rows(q)
        if sinks is not None:
            sinks = (sinks if sinks.dtype in HALVES else sinks.float()).contiguous()
        inputs = q, k_cache, v_cache, as_int32(table), as_int32(starts), as_int32(lengths), *options, sinks
        scales = kernel_scale(k_scale, k_cache), kernel_scale(v_scale, v_cache)
        # The kernels store pairs of elements.
        if row_alignment(out) >= 2 * out.element_size():
            raw_op(out, *inputs, *scales)
            return
        self.require_writable((out,))
        aligned = aligned_copy(out)
        raw_op(aligned, *inputs, *scales)
        out.copy_(aligned)

    def planned_launches(
        self, card: Card, decision: Decision, *arguments: Any, counters: int = 0
    ) -> list[_plan.PlannedLaunch]:
        _, q, k_cache, v_cache, table, _, _, max_queries, max_keys, _, _, window, softcap, *_ = arguments
        caches = cache_signature(k_cache, v_cache)
        problem = _problem(q.dtype, q.shape, table.shape, caches, softcap, max_queries, max_keys, window, counters)
        return _plan.attention_launches(card.arch, problem)

    def samples(self, dtype: torch.dtype) -> Iterator[Arguments]:
        """One sequence prefills 40 tokens, and another decodes one over enough keys to be split."""
        cases = (64, dtype), (96, torch.float8_e4m3fn), (128, torch.float8_e4m3fnuz), (256, dtype), (576, dtype)
        for head, cache_dtype in cases:
            is_latent = head == 576
            layer = AttentionLayer("", 4, 1 if is_latent else 2, head, 400, 512 if is_latent else 0, is_latent)
            out, q, *caches = _random_tensors(layer, 41, dtype, cache_dtype, "cpu")
            table = torch.stack([torch.randperm(len(caches[0]), dtype=torch.int32) for _ in range(2)])
            indices = table, torch.tensor([0, 40, 41]).int(), torch.tensor([90, 395]).int()
            sinks = torch.randn(4) if head == 64 else None
            scales = (torch.tensor(0.5), torch.tensor(2.0)) if cache_dtype != dtype else (None, None)
            window_and_softcap = (70, 2.0) if head == 128 else (0, 0.0)
            yield out, q, *caches, *indices, 40, 395, head**-0.5, True, *window_and_softcap, sinks, *scales

    def layer_call(self, layer: Layer, tokens: int, dtype: torch.dtype, device: str) -> LayerCall | None:
        if not isinstance(layer, AttentionLayer):
            return None
        keys = max(tokens, layer.context)
        out, q, *caches = _random_tensors(layer, tokens, dtype, dtype, device)
        table = torch.arange(len(caches[0]), dtype=torch.int32, device=device)[None]
        starts, lengths = (torch.tensor(values, dtype=torch.int32, device=device) for values in ([0, tokens], [keys]))
        options = tokens, keys, layer.head**-0.5, True, 0, 0.0, None, None, None
        return LayerCall(layer.name, (out, q, *caches, table, starts, lengths, *options))


def _random_tensors(
    layer: AttentionLayer, tokens: int, dtype: torch.dtype, cache_dtype: torch.dtype, device: str
) -> list[Tensor]:
    """out, q and the two caches."""
    k, v = random_caches(max(tokens, layer.context), layer.kv_heads, layer.head, cache_dtype, device, layer.value_head)
    heads = (random(tokens, layer.q_heads, cache.shape[3], dtype=dtype, device=device) for cache in (v, k))
    return [*heads, k, k[..., : layer.value_head] if layer.is_latent else v]


PAGED_ATTENTION = register(PagedAttention())
