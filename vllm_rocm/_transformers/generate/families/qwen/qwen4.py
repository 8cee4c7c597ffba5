"""Flash-Next and Qwen4 have Qwen3.5's blocks between hyper-connections, and an indexer in front of attention.

Flash-Next also adds embeddings of n-grams to its streams.
"""

from typing import Any

from vllm_rocm._decode.blocks.attention import Attention
from vllm_rocm._decode.layers.hyper import HyperLayer
from vllm_rocm._transformers.generate.describe import mixers, rope, streams
from vllm_rocm._transformers.generate.describe.model import Family, MtpNames
from vllm_rocm._transformers.generate.families.qwen import qwen3_next

_MTP = MtpNames(
    "mtp.",
    "layers.0.",
    "pre_fc_norm_embedding",
    "pre_fc_norm_hidden",
    "fc_embedding",
    "hyper_connection_mixer",
    "fc_hidden",
)


def _layer(layer: Any, config: Any) -> HyperLayer:
    mixer, out = qwen3_next.mixer_of(layer, None)
    ngrams = getattr(layer, "ple", None)
    return HyperLayer(
        mixers.with_indexer(mixer, layer.self_attn.indexer) if isinstance(mixer, Attention) else mixer,
        out,
        qwen3_next.feed_forward_of(layer.mlp, None, always_renormalizes=False),
        streams.hyper_connection(layer.attn_hyper_connection),
        streams.hyper_connection(layer.mlp_hyper_connection),
        None if ngrams is None else streams.ngram_layer(ngrams, config),
    )


FAMILIES = {
    package + suffix: Family(package, _layer, body, rope.THREE_AXES, mtp=_MTP)
    for package in ("qwen4", "qwen4_moe", "qwen4_exp")
    for suffix, body in (("_text", "model"), ("", "model.language_model"))
}
