"""Latent attention, in place of vLLM's Triton decode.

vLLM's prefill expands the latents and needs flash-attn or AITER. Without either, prompts attend over the latents too.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonDecodeMetadata, QueryLenSupport
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.selector import get_mla_prefill_backend
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend, TritonMLAImpl, TritonMLAMetadataBuilder
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_rocm._ops.attention import paged_attention
from vllm_rocm._vllm import backends, hooks, report
from vllm_rocm._vllm.policy import Policy


@dataclass
class _Queries(MLACommonDecodeMetadata):
    starts: Tensor
    longest: int


class VllmRocmLatentImpl(TritonMLAImpl):
    can_return_lse_for_decode = False
    supports_dcp = False

    def register_decode_warmup(self, *_: Any) -> None:
        """No Triton kernel runs."""

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        queries = attn_metadata.decode
        keys = kv_c_and_k_pe_cache[:, :, None]
        scale = layer._k_scale if keys.dtype.itemsize == 1 else None
        out = paged_attention(
            torch.cat(q, -1) if isinstance(q, tuple) else q,
            keys,
            keys[..., : self.kv_lora_rank],
            queries.block_table,
            queries.starts,
            queries.seq_lens,
            queries.longest,
            attn_metadata.max_seq_len,
            scale=self.scale,
            causal=attn_metadata.causal,
            k_scale=scale,
            v_scale=scale,
        )
        return out, None


class VllmRocmLatentBuilder(TritonMLAMetadataBuilder):
    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, query_start_loc_device: Tensor, max_query_len: int,
        **_: Any,
    ) -> _Queries:  # fmt: skip
        return _Queries(block_table_tensor, seq_lens_device, None, query_start_loc_device, max_query_len)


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
    if not layer.use_mla or layer.use_sparse or named not in (None, backends.SLOT):
        return None
    reason = backends.why_not("latent", layer)
    if layer.has_sliding_window or layer.use_dcp or layer.use_pcp:
        reason = "the layer has a window, or its context is split over ranks"
    if not reason and named is None and vllms_choice() != AttentionBackendEnum.TRITON_MLA.get_path():
        reason = "it has chosen AITER"
    if report.leaves("latent", reason):
        return None
    config = get_current_vllm_config()
    if config.attention_config.mla_prefill_backend is None:
        try:
            get_mla_prefill_backend(config)
        except ValueError:
            hooks.replace(current_platform, "get_mla_prefill_backend_cls", lambda selector_config: NoExpandedPrefill)
    has_no_prefill = get_mla_prefill_backend(config) is NoExpandedPrefill
    return backends.path_of(VllmRocmLatentPrefillBackend if has_no_prefill else VllmRocmLatentBackend)


def prepare() -> None:
    queries = (
        "block_table_tensor seq_lens_device max_seq_len query_start_loc_cpu query_start_loc_device num_decode_tokens "
        "max_query_len dcp_tot_seq_lens_device"
    )
    hooks.require_parameters(TritonMLAImpl.forward_mqa, "q kv_c_and_k_pe_cache attn_metadata layer")
    hooks.require_parameters(TritonMLAMetadataBuilder._build_decode, queries)
    hooks.require_parameters(MLACommonDecodeMetadata, "block_table seq_lens dcp_tot_seq_lens")
    hooks.require_concrete(NoExpandedPrefill)
    backends.prepare()


def take_over(policy: Policy) -> None:
    backends.choose_first(_choose)


def runs(layer: nn.Module, dtype: torch.dtype) -> bool:
    return isinstance(getattr(layer, "impl", None), VllmRocmLatentImpl)
