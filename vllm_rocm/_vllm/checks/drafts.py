"""Feeds a few sequences to a recurrent layer as speculative decoding does, with drafts of which some are rejected."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode

from vllm_rocm._vllm.checks import Result
from vllm_rocm._vllm.checks.batches import NAME, SEQUENCES, batch_of, builder_with_cache
from vllm_rocm._vllm.checks.sandbox import Sandbox

DRAFTS = 3


class Row(NamedTuple):
    sequence: int
    tokens: int
    accepted: int = 0  # Of a decode's tokens, with the one in front of its drafts. A prefill has zero.


# Prompts, drafts in front of a prefill and behind one, and then only drafts. Each count is accepted and then read.
STEPS = (
    (Row(0, 1), Row(1, 5), Row(2, 20)),
    (Row(0, 4, 2), Row(1, 4, 4), Row(2, 40)),
    (Row(2, 1), Row(0, 4, 3), Row(1, 4, 1)),
    (Row(0, 1, 1), Row(2, 3, 2), Row(1, 4, 4)),
    (Row(1, 4, 1), Row(2, 4, 3), Row(0, 4, 4)),
)


def speculate(box: Sandbox, speculative_config: Any) -> None:
    """Gives the sandbox the engine's way of drafting, and the buffers of full graphs. No graph is captured."""
    box.config.speculative_config = copy.copy(speculative_config)
    vars(box.config.speculative_config).update(num_speculative_tokens=DRAFTS, prefill_skip_draft_verification=False)
    vars(box.config.compilation_config).update(cudagraph_mode=CUDAGraphMode.FULL, max_cudagraph_capture_size=None)


def stepped_with_drafts(box: Sandbox, layer: Any, x: Tensor, expected: Tensor) -> Iterator[Result]:
    """`x` and `expected` are [SEQUENCES, tokens, ...]. A result has the tokens that were accepted."""
    table = torch.arange(SEQUENCES * (1 + DRAFTS), 0, -1, dtype=torch.int32).view(SEQUENCES, -1)
    builder = builder_with_cache(box, layer, layer.get_kv_cache_config(box.config).spec, table.numel())
    lengths = torch.zeros(SEQUENCES, dtype=torch.int32)
    accepted = torch.ones_like(lengths)
    for step in STEPS:
        order, counts, now_accepted = torch.tensor(step, dtype=torch.int32).T
        is_prefill = now_accepted == 0
        kept = torch.where(is_prefill, counts, now_accepted)
        rows = torch.repeat_interleave(counts)
        offsets = torch.cat([torch.arange(row.tokens) for row in step])
        places = order[rows], lengths[order][rows] + offsets
        is_kept = offsets < kept[rows]
        # A rejected draft is another token than the one that later takes its place.
        tokens = torch.where(is_kept[:, None], x[places], -x[places])

        # A graph pads a batch with tokens, and one without prefills with an empty sequence too.
        tokens = torch.cat([tokens, tokens[:2]])
        empty = 0 if is_prefill.any() else 1
        batch = batch_of(
            _padded(counts, empty, 0).tolist(),
            _padded(lengths[order], empty, 0),
            _padded(table[order], empty, 0),
            torch.full((len(tokens) if empty else len(rows),), -1),
            box.device,
        ).replace(is_prefilling=_padded(is_prefill, empty, 0))
        metadata = builder.build(
            0,
            batch,
            num_accepted_tokens=_padded(accepted[order], empty, 1).to(box.device),
            num_decode_draft_tokens_cpu=_padded(torch.where(is_prefill, -1, counts - 1), empty, -1),
        )
        with box.step({NAME: metadata}):
            got = layer(box.on_card(tokens))
        case = f"a batch of {counts.tolist()} tokens with drafts"
        yield Result(case, got[: len(rows)][is_kept.to(box.device)], expected[places][is_kept])
        lengths[order] += kept
        accepted[order] = now_accepted.clamp(min=1)


def _padded(rows: Tensor, count: int, value: int) -> Tensor:
    return torch.cat([rows, rows.new_full((count, *rows.shape[1:]), value)])
