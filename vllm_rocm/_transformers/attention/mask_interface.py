"""Builds each mask as the model's previous attention did, and lets the layers of a pass share one plan for it."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import masking_utils

from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.write_watch import WriteWatch, can_watch
from vllm_rocm._transformers.attention.masks import (
    AttentionShape,
    MaskPlan,
    is_capturing,
    only_hides,
    plan_for_mask,
    plan_without_mask,
)

_STOCK_EAGER_MASK = masking_utils.eager_mask


@dataclass
class _BuiltMask:
    """What we know of a mask that was built here. It holds until someone writes to the mask."""

    watch: WriteWatch
    in_capture: bool
    is_binary: bool
    plans: dict[tuple[AttentionShape, int], MaskPlan] = field(default_factory=dict)


_built = WeakIdKeyDictionary()


def build_mask(previous: str, *args: Any, **kwargs: Any) -> Any:
    builder = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[previous]
    is_binary = builder is _STOCK_EAGER_MASK
    if getattr(kwargs.get("config"), "num_kv_shared_layers", 0) and kwargs.get("q_length") != 1:
        kwargs["allow_is_causal_skip"] = False  # Those layers may get only the last queries, and need their mask.
    mask = builder(*args, **kwargs)
    if not torch.compiler.is_compiling() and can_watch(mask):
        _built[mask] = _BuiltMask(WriteWatch(mask), is_capturing(mask.device), is_binary)
    if is_binary and mask is not None:
        mask._vllm_rocm_was_binary = True  # The compiler follows an attribute, and can't follow `_built`.
    return mask


def plan_for(mask: Tensor | None, sizes: AttentionShape, causal: bool) -> MaskPlan:
    """`causal` counts only without a mask.

    Raises:
        UnsupportedError: if our kernel can't follow the mask.
    """
    if torch.compiler.is_compiling():
        return plan_without_mask(sizes, causal) if mask is None else _compiled_plan(mask, sizes)
    capturing = is_capturing(sizes.device)
    if mask is None:
        # A graph must own the tensors that it reads.
        return plan_without_mask(sizes, causal) if capturing else _kept_plan(sizes, causal, _stream_of(sizes))
    built = _built.get(mask)
    # A mask from outside a capture may hold other values at each replay.
    if built is None or built.watch.has_seen_a_write(mask) or built.in_capture != capturing:
        return plan_for_mask(mask, sizes, known_binary=False)
    key = sizes, _stream_of(sizes)
    if key not in built.plans:
        built.plans[key] = plan_for_mask(mask, sizes, built.is_binary)
    return built.plans[key]


def _compiled_plan(mask: Tensor, sizes: AttentionShape) -> MaskPlan:
    was_binary = hasattr(mask, "_vllm_rocm_was_binary")
    plan = plan_for_mask(mask, sizes, was_binary)
    if was_binary:
        # Compiled code can't branch on a write to the mask, so it can only stop.
        torch_internals.assert_on_device(
            only_hides(mask), "vllm_rocm: a bias was added to the mask in place; add it to a copy"
        )
    return plan


@functools.lru_cache(maxsize=16)
def _kept_plan(sizes: AttentionShape, causal: bool, stream: int) -> MaskPlan:
    return plan_without_mask(sizes, causal)


def _stream_of(sizes: AttentionShape) -> int:
    """A plan's tensors are ready only for later work on the stream that computed them."""
    return torch_internals.current_stream_handle(sizes.device) if sizes.device.type == "cuda" else 0
