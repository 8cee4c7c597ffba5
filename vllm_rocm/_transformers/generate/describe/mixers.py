"""The first half of a layer, which mixes tokens: attention, latent attention or Gated DeltaNet."""

from collections.abc import Sequence
from typing import Any

from vllm_rocm._decode.blocks.attention import Attention, LatentAttention, absorbed_weights
from vllm_rocm._decode.blocks.deltanet import DeltaNet
from vllm_rocm._decode.blocks.indexed_attention import IndexedAttention, Indexer
from vllm_rocm._decode.blocks.projection import Norm, Projection, Projections
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.attention.choice import previous_name
from vllm_rocm._transformers.attention.interface import bind, why_not_heads, why_not_softcap, why_not_stock
from vllm_rocm._transformers.generate.describe.leaves import linear_of, norm_of
from vllm_rocm._transformers.layers.deltanet import AcceleratedDeltaNet
from vllm_rocm._transformers.layers.norms import PlainNorm, SigmoidGatedNorm, SiluGatedNorm
from vllm_rocm._transformers.layers.stock_code import is_stock

QKV = ("q_proj", "k_proj", "v_proj")


def deltanet(module: Any, norm: Norm | None) -> DeltaNet:
    if not isinstance(module, AcceleratedDeltaNet):
        raise UnsupportedError(f"{type(module).__name__} has not been accelerated")
    if reason := module.why_not(normed=True):
        raise UnsupportedError(reason)
    layer: Any = module
    projections = Projections.of([linear_of(getattr(module, name)) for name in module.projection_names()], norm)
    return DeltaNet(
        projections, module.as_values(), norm_of(layer.norm, layer.head_v_dim, SiluGatedNorm | SigmoidGatedNorm)
    )


def _require_our_attention(module: Any, key_size: int, value_size: int) -> None:
    previous = previous_name(module.config)
    if previous == module.config._attn_implementation:
        raise UnsupportedError(f"the model's attention is {previous}, and not ours")
    if reason := why_not_stock(bind(module, previous)) or why_not_heads(key_size, value_size):
        raise UnsupportedError(reason)
    if module.training and module.attention_dropout:
        raise UnsupportedError("attention dropout is on")


def latent_attention(module: Any, norm: Norm) -> LatentAttention:
    latent = module.kv_lora_rank
    _require_our_attention(module, latent + module.qk_rope_head_dim, latent)
    if not is_stock(module.expand_kv):
        raise UnsupportedError("expand_kv has been replaced")
    expand_kv = linear_of(module.kv_b_proj)
    if expand_kv.bias is not None or module.qk_nope_head_dim % 8:
        raise UnsupportedError("kv_b_proj has a bias, or keys whose size is not a multiple of 8")
    expand_q = None
    if module.q_lora_rank is not None:
        expand_q = Projection.of([linear_of(module.q_b_proj)], norm_of(module.q_a_layernorm, module.q_lora_rank))
    q_rows = module.num_heads * (module.qk_nope_head_dim + module.qk_rope_head_dim)
    if (module.q_b_proj if expand_q else module.q_proj).out_features != q_rows:
        raise UnsupportedError("the attention's sizes are not those of its weights")
    compressions = module.q_a_proj if expand_q else module.q_proj, module.kv_a_proj_with_mqa
    into_latent, out_of_latent = absorbed_weights(expand_kv, norm.weight, module.num_heads, module.qk_nope_head_dim)
    return LatentAttention(
        compress=Projections.of([linear_of(each) for each in compressions], norm),
        expand_q=expand_q,
        latent_norm=norm_of(module.kv_a_layernorm, latent, PlainNorm),
        into_latent=into_latent,
        out_of_latent=out_of_latent,
        rotated=module.qk_rope_head_dim,
        scale=module.scaling,
        interleaved=bool(module.config.rope_interleave),
    )


def attention(module: Any, norm: Norm | None, window: int | None = None, qkv: Sequence[str] = QKV) -> Attention:
    """With RoPE over the two halves of each head. `qkv` names the layers that give q, k and v."""
    _require_our_attention(module, module.head_dim, module.head_dim)
    projection = Projection.of([linear_of(getattr(module, name)) for name in qkv], norm)
    if len(qkv) > 1:
        kv_heads = projection.linears[1].weight.m // module.head_dim
    else:
        kv_heads = module.config.num_attention_heads // module.num_key_value_groups
    return Attention(projection, module.head_dim, kv_heads, module.scaling, window)


def with_indexer(block: Attention, module: Any) -> IndexedAttention:
    q_norm = norm_of(module.q_layernorm, module.index_head_dim)
    k_norm = norm_of(module.k_layernorm, module.index_head_dim)
    if q_norm[1:] != k_norm[1:] or module.index_kv_heads != 1:
        raise UnsupportedError("the indexer's norms have different formulas, or it has several heads of keys")
    sizes = module.compress_ratio, module.token_budget
    indexer = Indexer(module.index_head_dim, q_norm.weight, k_norm.weight, q_norm.eps, q_norm.offset, *sizes)
    return IndexedAttention.of(block, linear_of(module.index_qk_proj), indexer)


def window_by_layer_type(module: Any, config: Any) -> int | None:
    return config.sliding_window if config.layer_types[module.layer_idx] == "sliding_attention" else None


def with_qk_norms(block: Attention, module: Any) -> Attention:
    q_norm = norm_of(module.q_norm, module.head_dim)
    k_norm = norm_of(module.k_norm, module.head_dim)
    if q_norm[1:] != k_norm[1:]:
        raise UnsupportedError("the norms of q and k have different formulas")
    return block._replace(q_weight=q_norm.weight, k_weight=k_norm.weight, eps=q_norm.eps, offset=q_norm.offset)


def with_whole_norms(block: Attention, module: Any) -> Attention:
    """For norms of q and k that span all their heads."""
    q_rows, k_rows = (one.weight.m for one in block.qkv.linears[:2])
    return block._replace(whole_norms=(norm_of(module.q_norm, q_rows), norm_of(module.k_norm, k_rows)))


def with_softcap(block: Attention, module: Any) -> Attention:
    # transformers' sdpa attention drops the softcap.
    softcap = module.attn_logit_softcapping if previous_name(module.config) == "eager" else None
    if softcap is not None and (reason := why_not_softcap(softcap)):
        raise UnsupportedError(reason)
    return block._replace(softcap=softcap)


def with_sinks(block: Attention, module: Any) -> Attention:
    if (previous := previous_name(module.config)) != "eager":
        raise UnsupportedError(f"transformers' {previous} attention has no sinks")
    return block._replace(sinks=module.sinks.detach())
