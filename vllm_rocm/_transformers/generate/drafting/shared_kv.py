"""Joins an assistant that has no cache of its own to the layers of the model's."""

from typing import Any

from torch import Tensor

from vllm_rocm._decode.blocks.attention import Attention
from vllm_rocm._decode.cache.borrowed import BorrowedCache
from vllm_rocm._decode.cache.model_cache import ModelCache
from vllm_rocm._decode.drafts.draft_model import DraftParts
from vllm_rocm._decode.drafts.shared_kv import Clusters, SharedKvAssistant
from vllm_rocm._decode.embedding import Embedder
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.fused_model import FusedModel


def shared_kv_assistant(
    assistant: Any, own: FusedModel, model: FusedModel, cache: ModelCache, visible: Tensor | None, most: int
) -> SharedKvAssistant:
    """Raises UnsupportedError if the assistant was not made for this model."""
    types = getattr(model.body.config, "layer_types", None) or ()
    last_of_type = dict(zip(types, cache.paged, strict=False))
    stem = own.decoder.stem
    like = model.decoder.like
    if stem is None or (stem.widths[0], own.decoder.like.dtype) != (len(like), like.dtype) or cache.recurrent:
        raise UnsupportedError("it was made for a model of another kind, width or dtype")
    if not last_of_type.keys() >= set(own.layer_types):
        raise UnsupportedError("it has a type of layer that the model lacks")
    borrowed = [last_of_type[kind] for kind in own.layer_types]
    for mixer in (layer.mixer for layer in own.decoder.layers):
        if not isinstance(mixer, Attention) or mixer.source is None:
            raise UnsupportedError("one of its layers has keys of its own")
        store = borrowed[mixer.source]
        heads, size = store.heads[0]
        has_its_window = store.window is None or (mixer.window is not None and mixer.window <= store.window)
        if size != mixer.head or mixer.qkv.rows % (heads * size) or not has_its_window:
            raise UnsupportedError("its heads or its window are not those of the model's cache")
    parts = DraftParts(own.workspace, Embedder(model.embedder.look_up), own.text_angles)
    return SharedKvAssistant(parts, BorrowedCache(borrowed), visible, _clusters_of(assistant), most, model.costs)


def _clusters_of(assistant: Any) -> Clusters | None:
    if not assistant.config.use_ordered_embeddings:
        return None
    module = assistant.masked_embedding
    of_token = module.token_ordering.argsort() // module.vocab_size_per_centroid
    return Clusters(of_token, module.centroid_intermediate_top_k)
