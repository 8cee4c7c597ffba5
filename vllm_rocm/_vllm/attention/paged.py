"""vLLM's Triton backend, with our kernels for the calls that they cover."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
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

from vllm_rocm._ops.attention.kv_cache import write_kv_cache
from vllm_rocm._ops.attention.merging import MERGING_ATTENTION
from vllm_rocm._ops.attention.paged import kernels_read
from vllm_rocm._ops.core.counters import LazyCounters
from vllm_rocm._ops.core.eligibility import card_for
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._vllm import hooks, report, self_check, signatures
from vllm_rocm._vllm.attention import backends
from vllm_rocm._vllm.attention.backends import FP8_CACHES, PLAIN_CACHES, SLOT
from vllm_rocm._vllm.policy import Policy

_LAYER_OPTIONS = (
    "num_heads head_size scale num_kv_heads alibi_slopes use_alibi_sqrt cache_config quant_config logits_soft_cap "
    "per_layer_sliding_window prefix attn_type kv_sharing_target_layer_name mm_prefix_clamp_sliding_window "
    "use_mm_prefix attn_backend head_size_v query_pre_quantized **"
)
_IMPL_OPTIONS = (
    "num_heads head_size scale num_kv_heads alibi_slopes sliding_window kv_cache_dtype logits_soft_cap attn_type "
    "kv_sharing_target_layer_name sinks use_alibi_sqrt chunk_lookback"
)
_BATCH_FIELDS = (
    "num_actual_tokens max_query_len query_start_loc max_seq_len seq_lens block_table slot_mapping "
    "seq_threshold_3D num_par_softmax_segments softmax_segm_output softmax_segm_max softmax_segm_expsum causal "
    "scheduler_metadata mm_prefix_range mm_prefix_range_tensor rswa_prefix_lens rswa_window"
)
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
        self._counters = LazyCounters()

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
        reason = None
        if batch is not None:
            is_plain = output_scale is None and output_block_scale is None and output.dtype == query.dtype
            reason = self._why_not(layer, query, kv_cache) or self._why_not_batch(batch)
            reason = reason or (None if is_plain else "the output is quantized")
        if batch is None or report.leaves_call("attention", reason):
            scales = {"output_scale": output_scale, "output_block_scale": output_block_scale}
            return super().forward(layer, query, key, value, kv_cache, attn_metadata=batch, output=output, **scales)
        cache_scales = self._scales(layer)
        MERGING_ATTENTION(
            output[: batch.num_actual_tokens],
            query[: batch.num_actual_tokens],
            *self._caches(kv_cache),
            batch.block_table,
            batch.query_start_loc,
            batch.seq_lens,
            batch.max_query_len,
            batch.max_seq_len,
            self.scale,
            batch.causal,
            max(self.sliding_window[0] + 1, 0),  # vLLM counts the keys before a token's own, and has -1 for no window.
            self.logits_soft_cap or 0.0,
            self.sinks,
            cache_scales.get("k_scale"),
            cache_scales.get("v_scale"),
            self._counters.on(query.device),
        )
        return output

    def do_kv_cache_update(
        self, layer: nn.Module, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        reason = self._why_not(layer, key, kv_cache) if value.dtype == key.dtype else "keys and values differ in dtype"
        if report.leaves_call("attention", reason):
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping=slot_mapping)
            return
        tokens = min(len(key), len(slot_mapping))  # Either may be padded for a graph.
        caches = self._caches(kv_cache)
        write_kv_cache(key[:tokens], value[:tokens], *caches, slot_mapping[:tokens], **self._scales(layer))

    def why_not_layer(self, layer: nn.Module, dtype: torch.dtype) -> str | None:
        if self.attn_type != AttentionType.DECODER:
            return "the layer is no decoder's"
        if envs.VLLM_BATCH_INVARIANT:
            return "VLLM_BATCH_INVARIANT is set"
        option = signatures.new_option(layer) or signatures.new_option(self)
        return option or self_check.why_not("attention", dtype, self.kv_cache_dtype in FP8_CACHES)

    def why_not_mask(self) -> str | None:
        if self.alibi_slopes is not None:
            return "it has ALiBi"
        return "it attends in chunks" if self.chunk_lookback >= 0 else None

    def _why_not_batch(self, batch: TritonAttentionMetadata) -> str | None:
        if reason := signatures.new_field(batch, _BATCH_FIELDS) or self.why_not_mask():
            return reason
        if batch.mm_prefix_range_tensor is not None or batch.rswa_prefix_lens is not None:
            return "a prefix has a mask of its own"
        if batch.causal is True or (batch.causal is False and self.sliding_window[0] < 0):
            return None
        return "a window is not causal, or only some sequences are"

    def _why_not(self, layer: nn.Module, tokens: Tensor, kv_cache: Tensor) -> str | None:
        try:
            card_for((tokens, kv_cache))
        except UnsupportedError as error:
            return str(error)
        if reason := self.why_not_layer(layer, tokens.dtype):
            return reason
        if kv_cache.dim() != 4 or kv_cache.shape[1::2] != (self.num_kv_heads, 2 * self.head_size):
            return "the cache has another layout"
        if self.kv_cache_dtype in FP8_CACHES:
            if any(scale.numel() > 1 for scale in self._scales(layer).values()):
                return "the cache has a scale for each head"
        elif self.kv_cache_dtype not in PLAIN_CACHES or kv_cache.dtype != tokens.dtype:
            return f"the cache is {self.kv_cache_dtype}"
        return None if kernels_read(tokens, *self._caches(kv_cache)) else "our kernels can't read the cache"

    def _scales(self, layer: Any) -> dict[str, Tensor]:
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self.kv_cache_dtype in FP8_CACHES else {}

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Our K and V views of vLLM's [blocks, heads, block size, 2 * head size]."""
        if self.kv_cache_dtype in FP8_CACHES:
            kv_cache = kv_cache.view(self.fp8_dtype)
        k_cache, v_cache = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        return k_cache, v_cache


def _choose(policy: Policy, named: Any, layer: Any, vllms_choice: backends.Choice) -> str | None:
    if layer.use_mla or layer.attn_type != AttentionType.DECODER or named is SLOT:
        return None
    reason = f"the backend is set to {named.name}" if _is_users_choice(named) else None
    reason = reason or _why_vllm_keeps(policy, vllms_choice(), layer)
    reason = reason or backends.why_not("attention", layer, layer.kv_cache_dtype in FP8_CACHES)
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

    def verify_and_update_config(vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        was_open = False
        with report.skipping_on_error("attention for Gemma 4"):
            was_open = vllm_config.attention_config.backend is None and isinstance(vllm_config.additional_config, dict)
        theirs(vllm_config, *args, **kwargs)
        if was_open and vllm_config.attention_config.backend is AttentionBackendEnum.TRITON_ATTN:
            vllm_config.additional_config = vllm_config.additional_config | {_VLLM_NAMED_TRITON: True}

    hooks.replace(model_configs.Gemma4Config, "verify_and_update_config", staticmethod(verify_and_update_config))


def _why_vllm_keeps(policy: Policy, choice: str, layer: Any) -> str | None:
    if getattr(get_current_vllm_config().model_config, "architecture", None) in _NEEDS_TRITONS_NAME:
        return "the model requires TRITON_ATTN by name"
    if layer.use_adaptive_verification:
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
    backend = AttentionBackendEnum.ROCM_ATTN.get_class()
    block_size = layer.block_size or backend.get_preferred_block_size(config.cache_config.block_size)
    cache = layer.kv_cache_dtype or "auto"
    return rocm.use_rocm_custom_paged_attention(layer.dtype, layer.head_size, block_size, ratio, 1, 0, cache)


def prepare() -> None:
    """Registers at once: the name must resolve in the process that reads the command line."""
    hooks.require_instance_attributes(TritonAttentionImpl, "supports_quant_query_input")
    hooks.require_attributes(TritonAttentionMetadataBuilder, "_cudagraph_support")
    hooks.require_concrete(VllmRocmAttentionImpl)
    if SLOT.is_overridden():
        raise hooks.HookChangedError(f"another plugin has registered {SLOT.get_path()} as {SLOT.name}")
    signatures.adapt_overrides("attention", VllmRocmAttentionImpl, TritonAttentionImpl)
    signatures.adapt_overrides("attention", VllmRocmAttentionBackend, TritonAttentionBackend)
    signatures.watch_constructor(TritonAttentionImpl, _IMPL_OPTIONS)
    signatures.watch_constructor(Attention, _LAYER_OPTIONS)
    with report.skipping_on_error("attention for Gemma 4"):
        _watch_gemma_4()
    register_backend(SLOT, backends.path_of(VllmRocmAttentionBackend))


def take_over(policy: Policy) -> None:
    backends.choose_first("attention", functools.partial(_choose, policy))


def runs(layer: Any, dtype: torch.dtype) -> bool:
    impl = getattr(layer, "impl", None)
    if not isinstance(impl, VllmRocmAttentionImpl) or impl.attn_type != AttentionType.DECODER:
        return False
    reason = impl.why_not_mask() or backends.why_not_cache(impl.kv_cache_dtype, impl.head_size, dtype, is_latent=False)
    reason = reason or impl.why_not_layer(layer, dtype)
    return not report.leaves("attention", reason)
