"""A whole model, through the description that its family gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm_rocm._decode.forward import Decoder, Layer
from vllm_rocm._decode.layers.hyper import HyperLayer
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.describe.leaves import detached, norm_of, projection_of
from vllm_rocm._transformers.generate.describe.rope import PLAIN, Rope
from vllm_rocm._transformers.generate.describe.streams import last_mix
from vllm_rocm._transformers.layers.embeddings import QuantizedEmbedding
from vllm_rocm._weights.quantized import as_packed


@dataclass(frozen=True)
class Images:
    """How a model's language layers treat the tokens of images and videos, besides their embeddings.

    Attributes:
        seeing_ahead: From the text config and the inputs of a forward, the tokens that see all of their own image.
        see_beyond_windows: Whether such a token also sees the part of its image that a window would hide.
        stand_in: From the text config, the token that the model looks up in place of one that marks a modality.
        feed_first_layers: Whether an encoder's `deepstack_features` are added to the results of the first layers.
    """

    seeing_ahead: Callable[[Any, dict[str, Any]], Tensor | None] | None = None
    see_beyond_windows: bool = False
    stand_in: Callable[[Any], int] | None = None
    feed_first_layers: bool = False


@dataclass(frozen=True)
class MtpNames:
    """Where a checkpoint has its MTP layer. `{}` stands for the number of the model's own layers."""

    start: str
    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    last_norm: str
    hidden_projection: str | None = None  # With several streams, `projection` takes only the embeddings.


@dataclass(frozen=True)
class Family:
    """The models that share a file of transformers, and so a kind of layer.

    Attributes:
        package: That file's folder in `transformers.models`.
        layer: Composes blocks, from one of the model's layers and its text config.
        body: The name of the module that holds the layers.
        rope: Describes the body's `rotary_emb`.
        softcaps_logits: Whether the config's `final_logit_softcapping` applies.
        images: What the family does with them.
        finish: Adds to the decoder what the model does outside its layers.
        mtp: The names of an MTP layer's tensors, if its checkpoints may have one.
        text_packages: The folders of the language models that it may hold, if those are another family's.
    """

    package: str
    layer: Callable[[Any, Any], Layer]
    body: str = "model"
    rope: Rope = PLAIN
    softcaps_logits: bool = False
    images: Images = Images()
    finish: Callable[[Decoder, Any], Decoder] | None = None
    mtp: MtpNames | None = None
    text_packages: tuple[str, ...] = ()


def describe(model: Any, family: Family) -> Decoder:
    body = model.get_submodule(family.body)
    config = body.config
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise UnsupportedError("the model's attention is not causal")
    modules = body.layers[: config.num_hidden_layers]
    if not modules:
        raise UnsupportedError("the model has no layers")
    for index, module in enumerate(modules):
        mixer = module.linear_attn if "linear_attn" in module._modules else module.self_attn
        if mixer.layer_idx != index:
            raise UnsupportedError(f"layer {index} uses the cache of layer {mixer.layer_idx}")
    layers = tuple(family.layer(module, config) for module in modules)
    softcap = config.final_logit_softcapping if family.softcaps_logits else None
    has_streams = isinstance(layers[0], HyperLayer)
    last_norm = last_mix(body.hyper_connection_mixer) if has_streams else norm_of(body.norm, config.hidden_size)
    decoder = Decoder(layers, last_norm, projection_of(model.lm_head), softcap)
    decoder = decoder if family.finish is None else family.finish(decoder, model)
    if type(body.embed_tokens) is QuantizedEmbedding and decoder.embedding_scale == 1:
        table = detached(as_packed(body.embed_tokens.weight))
        return decoder._replace(table=table if table.order is None else None)
    return decoder
