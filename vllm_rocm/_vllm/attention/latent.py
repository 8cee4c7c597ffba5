"""Latent attention, in place of vLLM's Triton decode.

vLLM's prefill expands the latents and needs flash-attn or AITER. Without either, prompts attend over the latents too.
"""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLAAttention, MLACommonImpl, QueryLenSupport
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.selector import get_mla_prefill_backend
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend, TritonMLAImpl, TritonMLAMetadataBuilder
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_rocm._ops.attention.merging import MERGING_ATTENTION
from vllm_rocm._ops.core.counters import LazyCounters
from vllm_rocm._vllm import hooks, report, signatures, vllms_copy
from vllm_rocm._vllm.attention import backends
from vllm_rocm._vllm.policy import Policy

_LAYER_OPTIONS = (
    "num_heads scale qk_nope_head_dim qk_rope_head_dim v_head_dim q_lora_rank kv_lora_rank kv_b_proj dcp_q_replicate "
    "cache_config quant_config prefix attn_backend use_sparse indexer topk_indices_buffer index_group_builder "
    "non_causal_multi_token_decode shardq_eligible sliding_window prefill_backend_cls kv_sharing_target_layer_name "
    "writes_shared_kv_cache **"
)
_IMPL_OPTIONS = (
    "num_heads head_size scale num_kv_heads alibi_slopes sliding_window kv_cache_dtype logits_soft_cap attn_type "
    "kv_sharing_target_layer_name q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim qk_head_dim v_head_dim "
    "kv_b_proj indexer q_pad_num_heads **"
)
_BATCH_FIELDS = (
    "num_reqs max_query_len max_seq_len num_actual_tokens query_start_loc slot_mapping num_decodes num_decode_tokens "
    "num_prefills causal head_dim prefill decode shardq"
)
_DECODE_FIELDS = "block_table seq_lens dcp_tot_seq_lens"


class VllmRocmLatentImpl(TritonMLAImpl):
    can_return_lse_for_decode = False
    supports_dcp = False

    @functools.cached_property
    def _counters(self) -> LazyCounters:
        return LazyCounters()

    def register_decode_warmup(self, *_: Any, **__: Any) -> None:
        """No Triton kernel runs."""

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        queries = attn_metadata.decode
        reason = signatures.new_field(attn_metadata, _BATCH_FIELDS) or signatures.new_field(queries, _DECODE_FIELDS)
        if report.leaves_call("latent", reason or self.why_not_layer(layer)):
            return self._forward_with_triton(q, kv_c_and_k_pe_cache, attn_metadata, layer=layer)
        keys = kv_c_and_k_pe_cache[:, :, None]
        scale = layer._k_scale if keys.dtype.itemsize == 1 else None
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        out = q.new_empty(*q.shape[:2], self.kv_lora_rank)
        MERGING_ATTENTION(
            out,
            q,
            keys,
            keys[..., : self.kv_lora_rank],
            queries.block_table,
            queries.starts,
            queries.seq_lens,
            queries.longest,
            attn_metadata.max_seq_len,
            self.scale,
            attn_metadata.causal,
            *(0, 0.0, None),  # No window, softcap or sinks.
            scale,
            scale,
            self._counters.on(q.device),
        )
        return out, None

    def why_not_layer(self, layer: nn.Module) -> str | None:
        return signatures.new_option(layer) or signatures.new_option(self)

    def _forward_with_triton(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        # Its kernel takes the same number of queries from each sequence, which a batch of prompts does not have.
        if attn_metadata.decode.has_prompts:
            vllms_copy.refuse("latent")
        return super().forward_mqa(q, kv_c_and_k_pe_cache, attn_metadata, *args, **kwargs)


class VllmRocmLatentBuilder(TritonMLAMetadataBuilder):
    def _build_decode(self, *args: Any, **kwargs: Any) -> Any:
        queries = super()._build_decode(*args, **kwargs)
        queries.starts = kwargs["query_start_loc_device"]
        queries.longest = kwargs["max_query_len"]
        queries.has_prompts = self.query_len_support is QueryLenSupport.VARLEN and queries.longest > 1
        return queries


class VllmRocmLatentBackend(TritonMLABackend):
    @staticmethod
    def get_impl_cls() -> type[VllmRocmLatentImpl]:
        return VllmRocmLatentImpl

    @staticmethod
    def get_builder_cls() -> type[VllmRocmLatentBuilder]:
        return VllmRocmLatentBuilder


class VllmRocmLatentPrefillBuilder(VllmRocmLatentBuilder):
    """Counts a sequence with any number of queries as a decode."""

    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = 1 << 30

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The Triton builder would reserve a workspace for that many queries.
        super(TritonMLAMetadataBuilder, self).__init__(*args, **kwargs)


class VllmRocmLatentPrefillBackend(VllmRocmLatentBackend):
    @staticmethod
    def get_builder_cls() -> type[VllmRocmLatentBuilder]:
        return VllmRocmLatentPrefillBuilder


class NoExpandedPrefill(MLAPrefillBackend):
    """A layer refuses to be built without a prefill backend, though under the builder above no batch needs one."""

    @staticmethod
    def get_name() -> str:
        return "VLLM_ROCM_LATENT"

    def run_prefill_new_tokens(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("this layer's prefill needs flash-attn or AITER")

    run_prefill_context_chunk = run_prefill_new_tokens


def _choose(named: Any, layer: Any, vllms_choice: backends.Choice) -> str | None:
    if not layer.use_mla:
        return None
    config = get_current_vllm_config()
    backend = VllmRocmLatentBackend if _has_expanded_prefill(config) else VllmRocmLatentPrefillBackend
    if named not in (None, backends.SLOT):
        reason: str | None = f"the backend is set to {named.name}"
    elif layer.use_sparse or layer.has_sliding_window or layer.use_dcp or layer.use_pcp:
        reason = "the layer is sparse or has a window, or its context is split over ranks"
    elif named is None and vllms_choice() != AttentionBackendEnum.TRITON_MLA.get_path():
        reason = "it has chosen AITER"
    else:
        reason = backends.why_not("latent", layer, backend)
    if report.leaves("latent", reason):
        return None
    if backend is VllmRocmLatentPrefillBackend:
        hooks.replace(current_platform, "get_mla_prefill_backend_cls", lambda *_, **__: NoExpandedPrefill)
    return backends.path_of(backend)


def _has_expanded_prefill(config: Any) -> bool:
    if config.attention_config.mla_prefill_backend is not None:
        return True  # The user named it, and vLLM says so if it can't run.
    try:
        return get_mla_prefill_backend(config) is not NoExpandedPrefill
    except ValueError:
        return False


def prepare() -> None:
    impl = VllmRocmLatentImpl
    hooks.require_concrete(NoExpandedPrefill)
    signatures.adapt_overrides("latent", impl, TritonMLAImpl, forward_mqa=impl._forward_with_triton)
    signatures.watch_constructor(MLAAttention, _LAYER_OPTIONS)
    for kind in (TritonMLAImpl, MLACommonImpl):
        signatures.watch_constructor(kind, _IMPL_OPTIONS)


def take_over(policy: Policy) -> None:
    backends.choose_first("latent", _choose)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    impl = getattr(layer, "impl", None)
    return isinstance(impl, VllmRocmLatentImpl) and not report.leaves("latent", impl.why_not_layer(layer))
