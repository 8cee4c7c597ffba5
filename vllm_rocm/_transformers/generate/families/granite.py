"""Granite is Llama or Mixtral with multipliers: of the embeddings, of each branch, of attention's scores and of logits.

A layer adds `multiplier * branch` to the residual stream, which only RMS norms read. The decoder keeps that stream
divided by the multiplier, so that branches are added as they are. The norms give the same results once their eps is
divided by the multiplier's square. The stream is then several times larger, for which float16 may lack the range. So
in float16 the stream stays as it is, and a launch scales each branch.
"""

from typing import Any

import torch

from vllm_rocm._decode.blocks.mlp import DenseMlp, MoeMlp
from vllm_rocm._decode.blocks.projection import Norm
from vllm_rocm._decode.forward import Decoder, Layer
from vllm_rocm._decode.layers.post_norm import PostNormLayer
from vllm_rocm._decode.layers.pre_norm import DecoderLayer
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.describe import mixers, mlp
from vllm_rocm._transformers.generate.describe.leaves import pre_norms, projection_of
from vllm_rocm._transformers.generate.describe.model import Family

# Beside this eps, the mean square of any float16 values is lost in float32's rounding.
_DOMINANT_EPS = 2.0**60
_DIVISORS = 2.0**-8, 2.0**8


def _layer(layer: Any, config: Any) -> Layer:
    multiplier = layer.residual_multiplier
    if multiplier != config.residual_multiplier:
        raise UnsupportedError("a layer's residual_multiplier is not the config's")
    before_mixer, before_mlp = (_of_divided_stream(norm, config) for norm in pre_norms(layer, config))
    out = projection_of(layer.self_attn.o_proj)
    feed_forward = _feed_forward(layer, before_mlp)
    if _divisor(before_mixer, config) == multiplier:
        return DecoderLayer(mixers.attention(layer.self_attn, before_mixer), out, feed_forward)
    scaling = _scaling(before_mixer, multiplier)
    attention = mixers.attention(layer.self_attn, None)
    return PostNormLayer(attention, out, feed_forward, before_mixer, scaling, None, scaling)


def _feed_forward(layer: Any, norm: Norm) -> DenseMlp | MoeMlp:
    if "block_sparse_moe" not in layer._modules:
        return mlp.gated_mlp(layer.mlp, norm)
    block = layer.block_sparse_moe
    return mlp.moe_mlp(block.experts, block.router, mlp.softmax_routing(block.router), norm)


def _divisor(norm: Norm, config: Any) -> float:
    """Of the residual stream."""
    least, most = _DIVISORS
    if not least <= config.residual_multiplier <= most:
        raise UnsupportedError(f"the residual_multiplier is {config.residual_multiplier}; expected {least} to {most}")
    return config.residual_multiplier if norm.weight.dtype == torch.bfloat16 else 1.0


def _of_divided_stream(norm: Norm, config: Any) -> Norm:
    return norm._replace(eps=norm.eps / _divisor(norm, config) ** 2)


def _scaling(like: Norm, factor: float) -> Norm:
    """A norm that only multiplies. Its rstd is a constant, and its offset is applied in float32."""
    return Norm(torch.zeros_like(like.weight), _DOMINANT_EPS, factor * _DOMINANT_EPS**0.5)


def _with_multipliers(decoder: Decoder, model: Any) -> Decoder:
    assert isinstance(decoder.last_norm, Norm)
    return decoder._replace(
        last_norm=_of_divided_stream(decoder.last_norm, model.config),
        embedding_scale=model.model.embedding_multiplier / _divisor(decoder.last_norm, model.config),
        logit_divisor=model.config.logits_scaling,
    )


FAMILIES = {
    "granite": Family("granite", _layer, finish=_with_multipliers),
    "granitemoe": Family("granitemoe", _layer, finish=_with_multipliers),
}
