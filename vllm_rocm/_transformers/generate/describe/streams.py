"""The parts of a model whose residual is several streams: its hyper-connections and its n-gram layers."""

import functools
from typing import Any

import numpy as np
import torch
from torch import nn

from vllm_rocm._decode.blocks.hyper_connection import HyperConnection, StreamNorm
from vllm_rocm._decode.blocks.ngram import NGram
from vllm_rocm._decode.blocks.ngram_table import NGramTable
from vllm_rocm._decode.blocks.projection import Projections
from vllm_rocm._decode.layers.hyper import LastMix, NGramLayer
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._transformers.generate.describe.leaves import linear_of
from vllm_rocm._transformers.layers.host_tables import HostEmbedding
from vllm_rocm._transformers.layers.stock_code import is_stock, module_of


def stream_norm(module: Any, owner: Any) -> StreamNorm:
    """Each stream has its own mean square. `accelerate` leaves such a norm as it is, so it must be its family's own."""
    is_theirs = module_of(type(module).forward) == type(owner).__module__ and is_stock(module._norm)
    weight = module._parameters.get("weight")
    if not is_theirs or getattr(module, "group_size", None) != owner.hidden_size:
        raise UnsupportedError(f"{type(module).__name__} is not the model's own norm of each stream")
    if weight is None or weight.shape != (owner.hc_count * owner.hidden_size,) or not weight.is_contiguous():
        raise UnsupportedError(f"a {type(module).__name__}'s weight is not as wide as its input, or has gaps")
    return StreamNorm(weight.detach(), module.eps, 1.0, owner.hc_count)


def hyper_connection(module: Any) -> HyperConnection:
    inject = None if module.block_inject_weight is None else linear_of(module.block_inject_weight)
    mix = linear_of(module.input_mix_weight_down), linear_of(module.input_mix_weight_up)
    return HyperConnection.of(stream_norm(module.hc_norm, module), *mix, inject)


def last_mix(module: Any) -> LastMix:
    return LastMix(hyper_connection(module), module.hc_count, module.hc_norm.weight.detach()[: module.hidden_size])


def ngram_layer(module: Any, config: Any) -> NGramLayer:
    conv = module.conv1d
    if type(conv) is not nn.Conv1d or conv.bias is not None or conv.groups != conv.in_channels:
        raise UnsupportedError("the n-gram layer's convolution is not a depthwise one without a bias")
    norms = (stream_norm(each, module) for each in (module.norm_key, module.norm_query, module.norm_conv))
    key_norm, query_norm, conv_norm = norms
    if not key_norm.eps == query_norm.eps == conv_norm.eps:
        raise UnsupportedError("the n-gram layer's norms have different epsilons")
    projections = Projections.of([linear_of(module.key_proj), linear_of(module.value_proj)], None)
    block = NGram(projections, key_norm, query_norm, conv_norm, conv.weight.detach()[:, 0], conv.dilation[0])
    if block.state_shape(1)[2] != module.short_conv_state_len:
        raise UnsupportedError("the n-gram layer's state is not as long as its convolution")
    # Its cache is among the last ones, so it is counted from the end.
    number = config.ple_layer_ids.index(module.layer_idx + 1) - len(config.ple_layer_ids)
    return NGramLayer(block, _table(module.ple_embedding, conv.weight.dtype), number)


def _table(module: Any, dtype: torch.dtype) -> NGramTable:
    table = module.ngram_embedding
    buffers = module.layer_multipliers, module.ngram_heads_vocab_sizes, module.ngram_heads_offsets
    is_outline = buffers[0].is_meta  # `explain` needs only the sizes of a model that has no values.
    if not is_outline and not isinstance(table, HostEmbedding):
        raise UnsupportedError("the table of n-grams is not in the host's memory")
    multipliers, *by_head = ([0] * len(each) if is_outline else each.tolist() for each in buffers)
    primes, offsets = (np.array(each).reshape(-1, module.heads_per_ngram) for each in by_head)
    gather = functools.partial(HostEmbedding.rows, table)
    return NGramTable(gather, np.array(multipliers), primes, offsets, module.eos_token_id, table.embedding_dim, dtype)
