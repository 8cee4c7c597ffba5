"""A whole model, through the description that its family gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_rocm._decode.forward import Decoder, DecoderLayer
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.describe.leaves import detached, norm_of, projection_of
from vllm_rocm._transformers.layers.embeddings import QuantizedEmbedding
from vllm_rocm._weights.quantized import as_packed


@dataclass(frozen=True)
class Rope:
    """How to call a model's rotary module, and to read what it returns."""

    by_layer_type: bool = False  # Each type of layer has angles of its own.
    repeats_angles: bool = True  # It gives each angle twice, once for each member of a pair.
    has_three_axes: bool = False  # A position has a time, a height and a width.

    def layer_types(self, config: Any) -> list[str | None]:
        """One entry for each of the model's rotations."""
        return sorted(set(config.layer_types)) if self.by_layer_type else [None]


@dataclass(frozen=True)
class MtpNames:
    """Where a checkpoint has its MTP layer. `{}` stands for the number of the model's own layers."""

    start: str
    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    last_norm: str


@dataclass(frozen=True)
class Family:
    """The models that share a file of transformers, and so a kind of layer.

    Attributes:
        package: That file's folder in `transformers.models`.
        layer: Composes blocks, from one of the model's layers and its text config.
        body: The name of the module that holds the layers.
        rope: Describes the body's `rotary_emb`.
        softcaps_logits: Whether the config's `final_logit_softcapping` applies.
        images_see_ahead: Whether a token that `token_type_ids` marks as an image's sees all of that image.
        finish: Adds to the decoder what the model does outside its layers.
        mtp: The names of an MTP layer's tensors, if its checkpoints may have one.
    """

    package: str
    layer: Callable[[Any, Any], DecoderLayer]
    body: str = "model"
    rope: Rope = Rope()
    softcaps_logits: bool = False
    images_see_ahead: bool = False
    finish: Callable[[Decoder, Any], Decoder] | None = None
    mtp: MtpNames | None = None


def describe(model: Any, family: Family) -> Decoder:
    body = model.get_submodule(family.body)
    config = body.config
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        raise UnsupportedError("the model's attention is not causal")
    modules = body.layers[: config.num_hidden_layers]
    for index, module in enumerate(modules):
        mixer = module.linear_attn if "linear_attn" in module._modules else module.self_attn
        if mixer.layer_idx != index:
            raise UnsupportedError(f"layer {index} uses the cache of layer {mixer.layer_idx}")
    layers = tuple(family.layer(module, config) for module in modules)
    softcap = config.final_logit_softcapping if family.softcaps_logits else None
    decoder = Decoder(layers, norm_of(body.norm, config.hidden_size), projection_of(model.lm_head), softcap)
    decoder = decoder if family.finish is None else family.finish(decoder, model)
    if type(body.embed_tokens) is QuantizedEmbedding and decoder.embedding_scale == 1:
        table = detached(as_packed(body.embed_tokens.weight))
        return decoder._replace(table=table if table.order is None else None)
    return decoder
