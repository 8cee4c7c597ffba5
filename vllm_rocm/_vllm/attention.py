"""`--attention-backend CUSTOM`: vLLM's Triton backend, with our kernels for the calls that they cover."""

from typing import Any

from torch import Tensor, nn
from vllm import envs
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
from vllm_rocm._vllm import hooks
from vllm_rocm._vllm.policy import Policy

# A name of our own would not do: a spawned engine unpickles its configuration before it loads any plugin.
SLOT = AttentionBackendEnum.CUSTOM
_FP8_CACHES = ("fp8", "fp8_e4m3")
_PLAIN_CACHES = ("auto", "float16", "bfloat16")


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
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self.kv_cache_dtype in _FP8_CACHES else {}

    def _caches(self, layer: nn.Module, tokens: Tensor, kv_cache: Tensor) -> tuple[Tensor, Tensor] | None:
        """Our K and V views of vLLM's [blocks, heads, block size, 2 * head size], or None if the call is Triton's."""
        if envs.VLLM_BATCH_INVARIANT or self.attn_type != AttentionType.DECODER:
            return None
        try:
            card_for((tokens, kv_cache))
        except UnsupportedError:
            return None
        if kv_cache.dim() != 4 or kv_cache.shape[1::2] != (self.num_kv_heads, 2 * self.head_size):
            return None
        if self.kv_cache_dtype in _FP8_CACHES and all(scale.numel() == 1 for scale in self._scales(layer).values()):
            kv_cache = kv_cache.view(self.fp8_dtype)
        elif self.kv_cache_dtype not in _PLAIN_CACHES or kv_cache.dtype != tokens.dtype:
            return None
        k_cache, v_cache = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        return (k_cache, v_cache) if kernels_read(tokens, k_cache, v_cache) else None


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
    hooks.require_attributes(envs, "VLLM_BATCH_INVARIANT")
    if SLOT.is_overridden():
        raise hooks.HookChangedError(f"another plugin has registered {SLOT.get_path()} as {SLOT.name}")
    register_backend(SLOT, f"{__name__}.{VllmRocmAttentionBackend.__name__}")


def take_over(policy: Policy) -> str | None:
    return None if envs.VLLM_BATCH_INVARIANT else f"attention (with --attention-backend {SLOT.name})"
