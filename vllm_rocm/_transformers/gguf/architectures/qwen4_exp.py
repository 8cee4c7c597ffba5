"""Flash-Next. It has Qwen3.5's DeltaNet, attention and experts, and they are stored as there.

The numbers of its n-grams' hash are keys, because a tensor of floats would round them.
"""

import warnings
from collections.abc import Iterator

import torch

from vllm_rocm._transformers.gguf.architectures import qwen3_next
from vllm_rocm._transformers.gguf.sources import Computed, FileBlock, Source, less_one
from vllm_rocm._transformers.gguf.usual import Architecture, Described, ModelSettings, MtpTensor, Wanted

_CONNECTION = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_CONNECTIONS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "model.hyper_connection_mixer": "output_hc",
}
_STEMS = {
    **qwen3_next.STEMS,
    **{
        f"{module}.{part}": f"{stem}_{end}"
        for module, stem in _CONNECTIONS.items()
        for part, end in (_CONNECTION | {"block_inject_weight": "inject"}).items()
    },
    **{f"self_attn.indexer.{name}_layernorm": f"indexer.{name}_norm" for name in "qk"},
    **{f"ple.{name}_proj": f"ple_{name}" for name in ("key", "value")},
    **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
_TABLE = "per_layer_token_embd"
_PUBLISHED_BLOCK = 4
_MAX_HEADS = 64  # transformers searches for a prime for each.


def _settings(file: Described) -> ModelSettings:
    keys = file.keys
    settings = qwen3_next.hybrid_settings(file, "qwen4_exp_text")
    return (
        settings
        | _ngrams(file, settings["vocab_size"])
        | {
            "output_gate_type": "sigmoid",
            "hc_count": keys.count("hyper_connection.count", least=2),
            "hc_lowrank": keys.size("hyper_connection.low_rank"),
            "indexer_n_heads": keys.count("attention.indexer.head_count"),
            "indexer_kv_heads": 1,
            "indexer_head_dim": keys.size("attention.indexer.key_length"),
            "indexer_budget": keys.size("attention.indexer.top_k"),
            "indexer_compress_ratio": _block_size(file),
        }
    )


def _block_size(file: Described) -> int:
    """The converter writes zeros if transformers has renamed the layers' types, as 5.27 does."""
    key = "attention.compress_ratios"
    sizes = set(file.keys.each_layer(key, file.keys.count("block_count"), least=0)) - {0}
    if len(sizes) > 1:
        raise ValueError(f"its key {file.keys.prefix}{key} has several sizes of block, which is unsupported")
    if not sizes:
        message = (
            f"the file's {key} are all zero, so the indexer takes Flash-Next's blocks of {_PUBLISHED_BLOCK} tokens"
        )
        warnings.warn(f"vllm_rocm: {message}", stacklevel=1)
    return min(sizes, default=_PUBLISHED_BLOCK)


def _ngrams(file: Described, vocabulary: int) -> ModelSettings:
    keys = file.keys
    keys.ignore("ple.image_token_id")
    if "ple.layers" not in keys:
        return {}
    size = keys.size("ple.ngram_size", least=2, most=_MAX_HEADS)
    heads_per_ngram = keys.size("ple.heads_per_ngram", most=_MAX_HEADS // (size - 1))
    heads = (size - 1) * heads_per_ngram
    table = FileBlock(file.tensors).tensor(f"{_TABLE}.weight")
    keys.expect("embedding_length_per_layer_input", table.row_width)
    sizes = keys.integers("ple.head_vocab_sizes", heads, least=1)
    offsets = keys.integers("ple.head_offsets", heads, least=0)
    if any(offset + count > table.rows for offset, count in zip(offsets, sizes, strict=True)):
        raise ValueError(f"its n-grams' rows run past the {table.rows} of {table.name}")
    return {
        "ple_layer_ids": [1 + layer for layer in keys.integers("ple.layers", 1, least=0, most=file.layers - 1)],
        "ple_embed_dim": heads * table.row_width,
        "ple_conv_kernel_size": keys.size("ple.conv_kernel"),
        "ngram_size": size,
        "heads_per_ngram": heads_per_ngram,
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": table.rows,
        "eos_token_id": keys.size("ple.eos_token_id", least=0, most=vocabulary - 1),
        "ngram_buffers": {
            "layer_multipliers": keys.integers("ple.layer_multipliers", size, least=0, most=2**63 - 1),
            "ngram_heads_vocab_sizes": sizes,
            "ngram_heads_offsets": offsets,
        },
    }


def _source(wanted: Wanted) -> Source:
    config = wanted.config
    owner, _, part = wanted.module.rpartition(".")
    if part == "ple_embedding":
        return Computed(lambda: torch.tensor(config.ngram_buffers[wanted.attribute], device="cpu"), ())
    if part == "index_qk_proj":
        rows, hidden = wanted.shape
        keys = config.indexer_head_dim
        return wanted.rows("indexer.q_proj", rows - keys, hidden) + wanted.rows("indexer.k_proj", keys, hidden)
    if owner in _CONNECTIONS and part in ("input_mix_weight_down", "block_inject_weight"):
        start = config.hc_lowrank if part == "block_inject_weight" else 0
        joined = f"{_CONNECTIONS[owner]}_down_inject"
        return qwen3_next.half(wanted, _STEMS[wanted.module], joined, start, config.hc_lowrank + config.hc_count)
    if part.startswith("norm_"):
        return less_one(wanted.rows(_STEMS[wanted.module], *wanted.shape))
    return qwen3_next.source(wanted, is_tiled=True)


def _mtp_extras(block: FileBlock, settings: ModelSettings) -> Iterator[MtpTensor]:
    hidden = settings["hidden_size"]
    streams = settings["hc_count"] * hidden
    rank = settings["hc_lowrank"]
    both = block.rows("eh_proj.weight", hidden, 2 * hidden)
    yield "fc_embedding", (hidden, hidden), Computed(lambda columns: columns[:, :hidden].contiguous(), (both,))
    yield "fc_hidden", (hidden, hidden), Computed(lambda columns: columns[:, hidden:].contiguous(), (both,))
    yield "pre_fc_norm_embedding", (hidden,), less_one(block.rows("enorm.weight", hidden))
    yield "pre_fc_norm_hidden", (streams,), less_one(block.rows("hnorm.weight", streams))
    for (part, end), shape in zip(_CONNECTION.items(), ((streams,), (rank, streams), (streams, rank)), strict=True):
        rows = block.rows(f"hc_head_{end}.weight", *shape)
        yield f"hyper_connection_mixer.{part}", shape, less_one(rows) if end == "norm" else rows


ARCHITECTURES = {
    "qwen4exp": Architecture(
        _settings, _source, _STEMS, may_have_mtp=True, names_mtp_apart=True, mtp_extras=_mtp_extras, host_table=_TABLE
    )
}
