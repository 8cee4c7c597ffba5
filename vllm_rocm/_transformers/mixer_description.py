"""The first half of a model's layer, as the fused decoder takes it."""

from typing import Any

from vllm_rocm import _plan
from vllm_rocm._decode.attention import Attention, LatentAttention
from vllm_rocm._decode.deltanet import DeltaNet
from vllm_rocm._decode.projection import Norm, Projection, Projections
from vllm_rocm._decode.step import Mixer
from vllm_rocm._ops.fused_linear import Linear
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.attention import bind, why_not_heads, why_not_softcap, why_not_stock
from vllm_rocm._transformers.attention_choice import previous_name
from vllm_rocm._transformers.classes import is_stock
from vllm_rocm._transformers.deltanet import AcceleratedDeltaNet
from vllm_rocm._transformers.families import Family, rope_layer_types
from vllm_rocm._transformers.leaf_description import linear_of, norm_of
from vllm_rocm._transformers.norms import PlainNorm, SiluGatedNorm


def mixer_of(layer: Any, family: Family, config: Any, index: int) -> tuple[Mixer, Linear]:
    """With its output projection."""
    norm = norm_of(layer.input_layernorm, config.hidden_size)
    is_recurrent = "linear_attn" in layer._modules
    module = layer.linear_attn if is_recurrent else layer.self_attn
    if module.layer_idx != index:
        raise UnsupportedError(f"layer {index} uses the cache of layer {module.layer_idx}")
    if is_recurrent:
        return _deltanet(module, norm), linear_of(module.out_proj)
    if family.has_latent_attention:
        return _latent_attention(module, norm), linear_of(module.o_proj)
    return _attention(module, family, config, norm), linear_of(module.o_proj)


def _deltanet(module: Any, norm: Norm) -> DeltaNet:
    if not isinstance(module, AcceleratedDeltaNet):
        raise UnsupportedError(f"{type(module).__name__} has not been accelerated")
    if reason := module.why_not(normed=True):
        raise UnsupportedError(reason)
    layer: Any = module
    projections = Projections.of([linear_of(getattr(module, name)) for name in module.projection_names()], norm)
    return DeltaNet(projections, module.as_values(), norm_of(layer.norm, layer.head_v_dim, SiluGatedNorm))


def _replaced_implementation(module: Any, key_size: int, value_size: int) -> str:
    """The name of the attention that ours stands in for. Raises UnsupportedError if it can't."""
    previous = previous_name(module.config)
    if previous == module.config._attn_implementation:
        raise UnsupportedError(f"the model's attention is {previous}, and not ours")
    if reason := why_not_stock(bind(module, previous)) or why_not_heads(key_size, value_size):
        raise UnsupportedError(reason)
    if module.training and module.attention_dropout:
        raise UnsupportedError("attention dropout is on")
    return previous


def _latent_attention(module: Any, norm: Norm) -> LatentAttention:
    latent = module.kv_lora_rank
    _replaced_implementation(module, latent + module.qk_rope_head_dim, latent)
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
    return LatentAttention(
        compress=Projections.of([linear_of(each) for each in compressions], norm),
        expand_q=expand_q,
        latent_norm=norm_of(module.kv_a_layernorm, latent, PlainNorm),
        expand_kv=expand_kv,
        heads=module.num_heads,
        unrotated=module.qk_nope_head_dim,
        rotated=module.qk_rope_head_dim,
        scale=module.scaling,
        interleaved=bool(module.config.rope_interleave),
    )


def _attention(module: Any, family: Family, config: Any, norm: Norm) -> Attention:
    previous = _replaced_implementation(module, module.head_dim, module.head_dim)
    if module.head_dim > _plan.MAX_ROPE_HEAD:
        raise UnsupportedError(
            f"the head size is {module.head_dim}; the decoder's RoPE takes up to {_plan.MAX_ROPE_HEAD}"
        )
    # transformers' sdpa attention drops the softcap.
    softcap = module.attn_logit_softcapping if family.softcaps_scores and previous == "eager" else None
    if softcap is not None and (reason := why_not_softcap(softcap)):
        raise UnsupportedError(reason)
    layer_type = config.layer_types[module.layer_idx] if family.window_by_layer_type else None
    has_window = family.window_in_every_layer or layer_type == "sliding_attention"
    rotation = rope_layer_types(family, config).index(layer_type if family.rope_by_layer_type else None)
    window = config.sliding_window if has_window else None
    qkv = Projection.of([linear_of(getattr(module, name)) for name in family.qkv], norm)
    plain = Attention(
        qkv, module.head_dim, module.scaling, softcap, window, rotation, family.interleaved_rope, family.gates_attention
    )
    if family.has_sinks:
        if previous != "eager":
            raise UnsupportedError(f"transformers' {previous} attention has no sinks")
        plain = plain._replace(sinks=module.sinks.detach())
    if not family.norms_q_and_k or not getattr(module, "use_qk_norm", True):
        return plain
    q_norm = norm_of(module.q_norm, module.head_dim)
    k_norm = norm_of(module.k_norm, module.head_dim)
    if q_norm[1:] != k_norm[1:]:
        raise UnsupportedError("the norms of q and k have different formulas")
    return plain._replace(q_weight=q_norm.weight, k_weight=k_norm.weight, eps=q_norm.eps, offset=q_norm.offset)
