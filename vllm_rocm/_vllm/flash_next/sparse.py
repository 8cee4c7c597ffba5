"""Sparse attention with its indexer: all between the projections, on vLLM's own three caches."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm._aiter_ops import rocm_aiter_ops
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.models.qwen4_exp.amd.model import Qwen4ExpQSAAttention  # Its own module can't be imported first.
from vllm.models.qwen4_exp.amd.qsa_indexer import QSAIndexer

from vllm_rocm._ops.core.counters import LazyCounters
from vllm_rocm._ops.core.definition import Arguments
from vllm_rocm._ops.sparse.attention import SPARSE_ATTENTION
from vllm_rocm._ops.sparse.prepare import PREPARE_SPARSE
from vllm_rocm._ops.sparse.selection import SELECT_TOKENS
from vllm_rocm._runtime.trace import TORCH
from vllm_rocm._vllm import report, self_check, signatures
from vllm_rocm._vllm.flash_next.subclasses import convert_when_built, require_an_eager_model
from vllm_rocm._vllm.policy import Policy

_OPTIONS = "vllm_config config layer_id quant_config reduce_results prefix"
_INDEXER_OPTIONS = "vllm_config config layer_id rotary_emb quant_config prefix"
_BATCH_FIELDS = "num_actual_tokens max_query_len block_table slot_mapping"
_INDEXER_BATCH_FIELDS = (
    "block_table slot_mapping seq_lens query_start_loc token_to_req logical_positions visible_blocks k_work_metadata "
    "common_slot_mapping num_actual_tokens num_decodes num_decode_tokens num_prefills num_prefill_tokens "
    "max_query_len decode_query_len max_seq_len storage_block_size compress_ratio"
)


class OurSparseAttention(Qwen4ExpQSAAttention):
    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        qkv, _ = self.qkv_proj(hidden_states)
        index_qk, _ = self.indexer.index_qk_proj(hidden_states)
        heads = qkv.new_empty(len(qkv), self.num_heads, self.head_dim)
        self._attend(heads, positions, hidden_states, qkv, index_qk)
        return self.o_proj(heads.flatten(1))[0]

    @functools.cached_property
    def _counters(self) -> LazyCounters:
        return LazyCounters()

    @eager_break_during_capture  # Unless the graph is a full one, the batch differs at each replay.
    def _attend(self, heads: Tensor, positions: Tensor, hidden_states: Tensor, qkv: Tensor, index_qk: Tensor) -> None:
        counters = self._counters.on(heads.device)
        batches = get_forward_context().attn_metadata
        if batches is None:  # vLLM is measuring its memory.
            heads.zero_()
            return
        indexer = self.indexer
        names = self.layer_name, indexer.raw_key_cache.prefix, indexer.compressed_key_cache.prefix
        batch, raw, blocks = (batches[name] for name in names)
        reason = signatures.new_field(batch, _BATCH_FIELDS) or signatures.new_field(blocks, _INDEXER_BATCH_FIELDS)
        if report.leaves_call("sparse", reason):
            self._attend_with_vllm(heads, positions, hidden_states, qkv)
            return

        count = batch.num_actual_tokens
        q_and_gate, k, v = qkv[:count].unflatten(1, (-1, self.head_dim)).tensor_split(self._ends_of_q_and_k(), 1)
        index_heads = index_qk[:count].unflatten(1, (-1, indexer.index_head_dim)).tensor_split([-1], 1)
        kv_caches = self.kv_cache.transpose(1, 2).chunk(2, 3)
        block_keys = indexer.compressed_key_cache.kv_cache
        q, index_q = PREPARE_SPARSE(
            *(q_and_gate[:, 0::2], k, v, *index_heads),
            *self._norms(),
            *self._rotation(positions[..., :count], qkv),
            *(*kv_caches, batch.slot_mapping[:count], block_keys, blocks.slot_mapping),
            *(indexer.raw_key_cache.kv_cache, raw.block_table[: len(raw.query_start_loc) - 1, 0]),
            *(raw.token_to_req, raw.logical_positions, raw.query_start_loc, indexer.compress_ratio),
        )
        lists = self.topk_indices_buffer[:count]
        if not indexer.skip_topk:  # A drafter's later steps keep the lists of its first.
            queries = blocks.token_to_req, blocks.logical_positions, blocks.seq_lens
            sizes = indexer.compress_ratio, blocks.max_seq_len
            SELECT_TOKENS(lists, index_q, block_keys[:, :, 0], blocks.block_table, *queries, None, *sizes)
        options = self.scaling, 0.0, None, q_and_gate[:, 1::2], counters
        SPARSE_ATTENTION(heads[:count], q, *kv_caches, lists, batch.block_table, raw.token_to_req, *options)
        heads[count:].zero_()

    def _ends_of_q_and_k(self) -> list[int]:
        """In heads of the projection, where each query is followed by its gate."""
        return [2 * self.num_heads, 2 * self.num_heads + self.num_kv_heads]

    def _norms(self) -> Arguments:
        norms = self.q_norm, self.k_norm, self.indexer.q_layernorm, self.indexer.k_layernorm
        return *(norm.weight.data for norm in norms), self.q_norm.variance_epsilon, 1.0

    def _rotation(self, positions: Tensor, like: Tensor) -> Arguments:
        _, *later_axes = getattr(self.rotary_emb, "mrope_section", None) or (0, 0, 0)
        return self.rotary_emb._match_cos_sin_cache_dtype(like), positions.expand(3, -1), *later_axes

    def _attend_with_vllm(self, heads: Tensor, positions: Tensor, hidden_states: Tensor, qkv: Tensor) -> None:
        if self.use_fused_qsa_prepare:
            gate = torch.empty_like(heads)
            self._run_qsa(hidden_states, positions, None, None, None, heads, qkv=qkv, gate=gate)
        else:
            *inputs, gate = (each.unflatten(1, (-1, self.head_dim)) for each in self._project_qkv_gate(qkv, positions))
            self._run_qsa(hidden_states, positions, *inputs, heads)
        heads.mul_(gate.sigmoid())


def _why_not(policy: Policy, layer: Any) -> str | None:
    indexer, rope = layer.indexer, layer.rotary_emb
    dtype = indexer.raw_key_cache.dtype
    if option := signatures.new_option(indexer):
        return option
    if layer.kv_cache_torch_dtype != dtype or indexer.indexer_dtype != dtype:
        return "a cache is not in the model's dtype"
    if not rope.is_neox_style or (getattr(rope, "mrope_section", None) and not rope.mrope_interleaved):
        return "RoPE pairs neighbours, or gives each axis a run of pairs"
    if rocm_aiter_ops.is_enabled() and not policy.prefers_ours:
        return "AITER is on"
    return _why_no_kernel(policy, layer, dtype) or self_check.why_not("sparse", dtype, layer.head_dim)


def _why_no_kernel(policy: Policy, layer: Any, dtype: torch.dtype) -> str | None:
    indexer = layer.indexer
    floats = functools.partial(torch.empty, dtype=dtype, device="meta")
    integers = functools.partial(torch.empty, dtype=torch.int32, device="meta")
    lists, table, rows = integers(1, indexer.output_width), integers(1, 1), integers(1)
    index_q, keys = floats(1, indexer.index_n_heads, indexer.index_head_dim), floats(1, 16, indexer.index_head_dim)
    q, cache = floats(1, layer.num_heads, layer.head_dim), floats(1, 16, layer.num_kv_heads, layer.head_dim)
    card = policy.cards[0]
    decisions = (
        PREPARE_SPARSE.decide(card, q, cache[0], cache[0], index_q, indexer.compress_ratio),
        SELECT_TOKENS.decide(card, lists, index_q, keys, table, rows, rows, rows, None, indexer.compress_ratio, 0),
        SPARSE_ATTENTION.decide(card, q, q, cache, cache, lists, table, rows, layer.scaling, 0.0, None, q, rows),
    )
    return next((decision.route.reason for decision in decisions if decision.route.op == TORCH), None)


def prepare() -> None:
    require_an_eager_model()
    signatures.adapt_overrides("sparse", OurSparseAttention, Qwen4ExpQSAAttention)
    signatures.watch_constructor(QSAIndexer, _INDEXER_OPTIONS)
    signatures.watch_constructor(Qwen4ExpQSAAttention, _OPTIONS)


def take_over(policy: Policy) -> None:
    convert_when_built("sparse", Qwen4ExpQSAAttention, OurSparseAttention, functools.partial(_why_not, policy))


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return isinstance(layer, OurSparseAttention)
