"""vLLM's Triton backend, with our kernels for the calls that they cover."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.models import config as model_configs
from vllm.platforms import rocm
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadata,
    TritonAttentionMetadataBuilder,
)

from vllm_rocm._ops.attention import kernels_read, paged_attention
from vllm_rocm._ops.eligibility import card_for
from vllm_rocm._ops.kv_cache import write_kv_cache
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import backends, hooks, report, self_check
from vllm_rocm._vllm.backends import FP8_CACHES, PLAIN_CACHES, SLOT
from vllm_rocm._vllm.policy import Policy

_DEFAULT_BLOCK_SIZE = 16
_NEEDS_TRITONS_NAME = ("Rnj1ForCausalLM",)  # Their layers assert on it.
# In the config's `additional_config`, which reaches the workers.
_VLLM_NAMED_TRITON = "vllm_rocm_may_replace_triton_attn"


class VllmRocmMetadataBuilder(TritonAttentionMetadataBuilder):
    # Our grids are sized by the longest query, which a graph of a mixed batch could exceed when it is replayed.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH


class VllmRocmAttentionBackend(TritonAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return SLOT.name

    @staticmethod
    def get_impl_cls() -> type["VllmRocmAttentionImpl"]:
        return VllmRocmAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[VllmRocmMetadataBuilder]:
        return VllmRocmMetadataBuilder


class VllmRocmAttentionImpl(TritonAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def forward(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: TritonAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        batch = attn_metadata  # None while vLLM measures its memory.
        is_plain = output_scale is None and output_block_scale is None and output.dtype == query.dtype
        caches = self._caches(layer, query, kv_cache) if is_plain and batch and self._has_our_mask(batch) else None
        if batch is None or caches is None:
            return super().forward(layer, query, key, value, kv_cache, batch, output, output_scale, output_block_scale)
        keys_before = self.sliding_window[0]
        paged_attention(
            query[: batch.num_actual_tokens],
            *caches,
            batch.block_table,
            batch.query_start_loc,
            batch.seq_lens,
            batch.max_query_len,
            batch.max_seq_len,
            scale=self.scale,
            causal=batch.causal,
            window=keys_before + 1 if keys_before >= 0 else None,
            softcap=self.logits_soft_cap or None,
            sinks=self.sinks,
            out=output[: batch.num_actual_tokens],
            **self._scales(layer),
        )
        return output

    def do_kv_cache_update(
        self, layer: nn.Module, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        caches = self._caches(layer, key, kv_cache) if value.dtype == key.dtype else None
        if caches is None:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
            return
        tokens = min(len(key), len(slot_mapping))  # Either may be padded for a graph.
        write_kv_cache(key[:tokens], value[:tokens], *caches, slot_mapping[:tokens], **self._scales(layer))

    def _has_our_mask(self, batch: TritonAttentionMetadata) -> bool:
        return (
            self.alibi_slopes is None
            and self.chunk_lookback < 0
            and (batch.causal is True or (batch.causal is False and self.sliding_window[0] < 0))
            and batch.mm_prefix_range_tensor is None
            and batch.rswa_prefix_lens is None
        )

    def _scales(self, layer: Any) -> dict[str, Tensor]:
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self.kv_cache_dtype in FP8_CACHES else {}

    def _caches(self, layer: nn.Module, tokens: Tensor, kv_cache: Tensor) -> tuple[Tensor, Tensor] | None:
        """Our K and V views of vLLM's [blocks, heads, block size, 2 * head size], or None if the call is Triton's."""
        if envs.VLLM_BATCH_INVARIANT or self.attn_type != AttentionType.DECODER:
            return None
        try:
            card_for((tokens, kv_cache))
        except UnsupportedError:
            return None
        if self_check.why_not("attention", tokens.dtype):
            return None
        if kv_cache.dim() != 4 or kv_cache.shape[1::2] != (self.num_kv_heads, 2 * self.head_size):
            return None
        if self.kv_cache_dtype in FP8_CACHES and all(scale.numel() == 1 for scale in self._scales(layer).values()):
            kv_cache = kv_cache.view(self.fp8_dtype)
        elif self.kv_cache_dtype not in PLAIN_CACHES or kv_cache.dtype != tokens.dtype:
            return None
        k_cache, v_cache = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        return (k_cache, v_cache) if kernels_read(tokens, k_cache, v_cache) else None


def _choose(policy: Policy, named: Any, layer: Any, vllms_choice: backends.Choice) -> str | None:
    if _is_users_choice(named) or layer.use_mla or layer.attn_type != AttentionType.DECODER:
        return None
    reason = _why_vllm_keeps(policy, vllms_choice(), layer) or backends.why_not("attention", layer)
    if not reason:
        capability = rocm.RocmPlatform.get_device_capability()
        invalid = VllmRocmAttentionBackend.validate_configuration(device_capability=capability, **layer._asdict())
        reason = ", ".join(invalid)
    return None if report.leaves("attention", reason) else backends.path_of(VllmRocmAttentionBackend)


def _is_users_choice(named: Any) -> bool:
    if named is not AttentionBackendEnum.TRITON_ATTN:
        return named is not None
    notes = get_current_vllm_config().additional_config
    return not (isinstance(notes, dict) and notes.get(_VLLM_NAMED_TRITON))


def _watch_gemma_4() -> None:
    """vLLM names Triton's backend for it, in the field that otherwise holds the user's choice."""
    theirs = model_configs.Gemma4Config.verify_and_update_config

    def verify_and_update_config(config: Any) -> None:
        was_open = config.attention_config.backend is None
        theirs(config)
        is_triton = config.attention_config.backend is AttentionBackendEnum.TRITON_ATTN
        if was_open and is_triton and isinstance(config.additional_config, dict):
            config.additional_config = config.additional_config | {_VLLM_NAMED_TRITON: True}

    hooks.replace(model_configs.Gemma4Config, "verify_and_update_config", staticmethod(verify_and_update_config))


def _why_vllm_keeps(policy: Policy, choice: str, layer: Any) -> str | None:
    if getattr(get_current_vllm_config().model_config, "architecture", None) in _NEEDS_TRITONS_NAME:
        return "the model requires TRITON_ATTN by name"
    if getattr(layer, "use_adaptive_verification", False):
        return "adaptive verification needs graphs of mixed batches"
    if choice == AttentionBackendEnum.TRITON_ATTN.get_path():
        return None
    if choice != AttentionBackendEnum.ROCM_ATTN.get_path():
        return f"it has chosen {choice.rpartition('.')[2]}"
    return "its HIP decode kernel serves the model" if not policy.prefers_ours and _hip_serves(layer) else None


def _hip_serves(layer: Any) -> bool:
    """The whole model, because vLLM's backend and ours lay a cache out differently, and its layers share one."""
    config = get_current_vllm_config()
    model = config.model_config
    # A hybrid's blocks grow to the size of its recurrent state.
    if layer.has_sliding_window or model.get_sliding_window() or model.is_hybrid:
        return False
    ratio = model.get_num_attention_heads(config.parallel_config) // model.get_num_kv_heads(config.parallel_config)
    block_size = layer.block_size or _DEFAULT_BLOCK_SIZE
    cache = layer.kv_cache_dtype or "auto"
    return rocm.use_rocm_custom_paged_attention(layer.dtype, layer.head_size, block_size, ratio, 1, 0, cache)


def prepare() -> None:
    """Registers at once: the name must resolve in the process that reads the command line."""
    options = (
        "num_heads head_size scale num_kv_heads alibi_slopes sliding_window kv_cache_dtype logits_soft_cap attn_type "
        "kv_sharing_target_layer_name sinks use_alibi_sqrt chunk_lookback"
    )
    inputs = "layer query key value kv_cache attn_metadata output output_scale output_block_scale"
    fields = (
        "num_actual_tokens max_query_len query_start_loc max_seq_len seq_lens block_table slot_mapping "
        "seq_threshold_3D num_par_softmax_segments softmax_segm_output softmax_segm_max softmax_segm_expsum causal "
        "scheduler_metadata mm_prefix_range mm_prefix_range_tensor rswa_prefix_lens rswa_window"
    )
    attributes = (
        "head_size num_kv_heads scale alibi_slopes sliding_window kv_cache_dtype logits_soft_cap attn_type sinks "
        "chunk_lookback fp8_dtype supports_quant_query_input"
    )
    hooks.require_parameters(TritonAttentionImpl.__init__, options)
    hooks.require_parameters(TritonAttentionImpl.forward, inputs)
    hooks.require_parameters(TritonAttentionImpl.do_kv_cache_update, "layer key value kv_cache slot_mapping")
    hooks.require_parameters(TritonAttentionMetadata, fields)
    hooks.require_instance_attributes(TritonAttentionImpl, attributes)
    hooks.require_attributes(TritonAttentionMetadataBuilder, "_cudagraph_support")
    hooks.require_attributes(rocm, "use_rocm_custom_paged_attention")
    if SLOT.is_overridden():
        raise hooks.HookChangedError(f"another plugin has registered {SLOT.get_path()} as {SLOT.name}")
    backends.prepare()
    _watch_gemma_4()
    register_backend(SLOT, backends.path_of(VllmRocmAttentionBackend))


def take_over(policy: Policy) -> None:
    backends.choose_first(functools.partial(_choose, policy))


def runs(layer: Any, dtype: torch.dtype) -> bool:
    impl = getattr(layer, "impl", None)
    if not isinstance(impl, VllmRocmAttentionImpl) or impl.attn_type != AttentionType.DECODER:
        return False
    sizes = SimpleNamespace(head_size=impl.head_size, dtype=dtype, kv_cache_dtype=impl.kv_cache_dtype, use_mla=False)
    reason = "it has ALiBi" if impl.alibi_slopes is not None else backends.why_not("attention", sizes)
    return not report.leaves("attention", reason)
