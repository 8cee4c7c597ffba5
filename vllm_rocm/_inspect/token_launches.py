"""The launches of a token in the fused decoder. They come from its own step, run on a model without values."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from vllm_rocm._decode.schedule import StepSchedule
from vllm_rocm._runtime import cards
from vllm_rocm._runtime.cards import Card
from vllm_rocm._runtime.errors import UnsupportedError
from vllm_rocm._runtime.trace import TORCH, withheld
from vllm_rocm._transformers.generate.entry import why_not_fused
from vllm_rocm._transformers.generate.fused_model import FusedModel


class TokenLaunches(NamedTuple):
    counts: Counter[tuple[str, str]]  # By op and kernel. A call that is left to torch has its reason for a kernel.
    why_not: str | None = None


@torch.no_grad()
def token_launches(model: Any, card: Card, context: int) -> TokenLaunches:
    """`model` is accelerated, and on the meta device. The token is the last of `context`.

    An assistant that reads another model's cache has no step of its own, and so no launches.
    """
    with cards.planning(card) as planned, withheld():
        if reason := why_not_fused(model):
            return TokenLaunches(Counter(), reason)
        try:
            fused = FusedModel(model)
            if not fused.decoder.cached_mixers:
                return TokenLaunches(Counter())
            cache = fused.adoption(DynamicCache(config=model.config), 1, is_int8=False).adopt(is_users=False)
        except UnsupportedError as error:
            return TokenLaunches(Counter(), str(error))
        cache.reserve(context, 1)
        cache.commit(context - 1)
        start = fused.rope_positions(torch.zeros(1, 1, dtype=torch.long, device="meta"), 1, 1)
        step = StepSchedule(fused.workspace, cache, None, start, fused.angles, fused.embedder, 1).bound()
        planned.clear()
        with withheld() as calls:
            step.as_written()
    counts = Counter((op, launch.kernel) for op, launch in planned)
    return TokenLaunches(counts + Counter((TORCH, call.reason) for call in calls if call.op == TORCH))
