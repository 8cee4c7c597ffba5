"""Feeds a few sequences to a layer that has a cache, in steps, with the metadata that vLLM's own builder makes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import compute_layer_kv_cache_shape_bytes

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.sandbox import Sandbox

NAME = "check.layers.0.attn"
SEQUENCES = 3
# Each sequence's new tokens: prompts, plain decoding, a mixed batch, and drafts. vLLM puts the decodes first.
STEPS = ((1, 5, 70), (1, 1, 1), (1, 2, 20), (2, 2, 2))
DECODE_STEPS = ((1, 1, 1),) * 3
LENGTH = sum(step[-1] for step in STEPS)

_STALE_BYTE = 0x3C  # A cache is never cleared. Repeated, this is a small finite number in every dtype.


def stepped(
    box: Sandbox, layer: Any, inputs: Sequence[Tensor], expected: Tensor, steps: Sequence[Sequence[int]] = STEPS,
    **options: Any,
) -> Iterator[Result]:  # fmt: skip
    """`inputs` and `expected` are [SEQUENCES, LENGTH, ...]. Each of `options` is a function of a step's token count."""
    spec = layer.get_kv_cache_config(box.config).spec
    blocks = -(-LENGTH // spec.block_size)
    table = torch.arange(SEQUENCES * blocks, 0, -1, dtype=torch.int32).view(SEQUENCES, blocks)  # Block 0 is padding.
    builder = builder_with_cache(box, layer, spec, table.numel())

    lengths = torch.zeros(SEQUENCES, dtype=torch.int32)
    for step in steps:
        counts = torch.tensor(step, dtype=torch.int32)
        sequences = torch.repeat_interleave(counts)
        positions = torch.cat([length + torch.arange(count) for length, count in zip(lengths, step, strict=True)])
        slots = table[sequences, positions // spec.block_size] * spec.block_size + positions % spec.block_size
        batch = batch_of(step, lengths, table, slots, box.device)
        with box.step({NAME: builder.build(0, batch)}, {NAME: batch.slot_mapping}):
            tokens = (box.on_card(each[sequences, positions]) for each in inputs)
            got = layer(*tokens, **{name: option(len(slots)) for name, option in options.items()})
        yield Result(f"a batch of {list(step)} tokens", got, expected[sequences, positions])
        lengths = lengths + counts


def builder_with_cache(box: Sandbox, layer: Any, spec: Any, blocks: int) -> Any:
    """Gives the layer a cache of so many blocks behind the one for padding, and returns the builder of its metadata."""
    shape = compute_layer_kv_cache_shape_bytes(spec, blocks + 1)
    cache = torch.full(shape, _STALE_BYTE, dtype=torch.int8, device=box.device)
    layer.bind_kv_cache(cache.view(getattr(spec, "dtype", torch.int8)))
    return layer.get_attn_backend().get_builder_cls()(spec, [NAME], box.config, box.device)


def batch_of(step: Sequence[int], cached: Tensor, table: Tensor, slots: Tensor, device: torch.device) -> Any:
    starts = torch.tensor([0, *itertools.accumulate(step)], dtype=torch.int32)
    lengths = cached + starts.diff()
    return CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(device),
        seq_lens_cpu_upper_bound=lengths,
        is_prefilling=(cached == 0) | (starts.diff() > 1),
        num_reqs=len(step),
        num_actual_tokens=len(slots),
        max_query_len=max(step),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table.to(device),
        slot_mapping=slots.to(device),
    )
