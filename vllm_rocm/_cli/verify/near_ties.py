"""Lets `--verify` compare logits after rounding has sent a token to another expert.

Both experts of a near tie are right, and their results differ by far more than any rounding. So the references are made
to follow our choices, and the choices themselves are judged by how far and how often they leave fp32's.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vllm_rocm._ops.core.raw import PRIVATE
from vllm_rocm._runtime.torch_internals import TorchDispatchMode, tree_leaves
from vllm_rocm._transformers.coverage import text_modules
from vllm_rocm._transformers.layers.experts import is_router, sizes_of, uses_the_interface

_NEAR = 1 / 32  # Of a token's largest logit.

# The logits hide a near tie that a bias or a group makes. Stock transformers flips those too, and a wrong router more.
_FLIPS_OVER_STOCKS = 3
_SPARE_SHARE = 0.05


class Choices(NamedTuple):
    """Those of one layer, for every token."""

    ids: Tensor
    weights: Tensor


class _MoeCalls(TorchDispatchMode):
    """Notes the choices in each call of `moe`."""

    def __init__(self) -> None:
        super().__init__()
        self._choices: list[Choices] = []
        self._addresses: set[int] = set()

    def by_layer(self, modules: dict[str, nn.Module]) -> dict[str, list[Choices]]:
        """The calls go to the layers in turn. A model may also hold experts that no text reaches."""
        called = [name for name, module in modules.items() if self._was_called(module)]
        return {name: self._choices[index :: len(called)] for index, name in enumerate(called)}

    def _was_called(self, module: nn.Module) -> bool:
        return any(tensor.data_ptr() in self._addresses for tensor in (*module.parameters(), *module.buffers()))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is PRIVATE.moe.default:
            _, weights, ids, *_ = args
            self._choices.append(Choices(ids.long(), weights.float()))
            self._addresses |= {each.data_ptr() for each in tree_leaves(args) if torch.is_tensor(each) and each.numel()}
        return op(*args, **kwargs or {})


def recorded(
    model: nn.Module, generate: Callable[[], object], prompt: int, tokens: int, *, is_fused: bool
) -> dict[str, Choices]:
    """The choices of each module of experts that takes every token once, by its name.

    A hook sees experts that torch runs too, but would keep the fused decoder from running.
    """
    modules = expert_modules(model)
    if not modules:
        return {}
    calls: dict[str, list[Choices]] = {name: [] for name in modules}

    def keep(name: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        __, ids, weights = arguments
        calls[name].append(Choices(ids.long(), weights.float()))

    with ExitStack() as watchers:
        if is_fused:
            moe_calls = watchers.enter_context(_MoeCalls())
        else:
            for name, module in modules.items():
                watchers.enter_context(module.register_forward_pre_hook(partial(keep, name)))
        generate()
    kept = slice(tokens if is_fused else None)  # The fused decoder may have queued a step past the stop.
    if is_fused:
        calls = {name: list(_without_padding(pieces, prompt)) for name, pieces in moe_calls.by_layer(modules).items()}
    fields = {name: zip(*pieces, strict=True) for name, pieces in calls.items() if pieces}
    choices = {name: Choices(*(torch.cat(pieces)[kept] for pieces in each)) for name, each in fields.items()}
    return {name: each for name, each in choices.items() if len(each.ids) == tokens}


def _without_padding(pieces: list[Choices], prompt: int) -> Iterator[Choices]:
    """The fused decoder may add rows to the last chunk of a prompt."""
    for ids, weights in pieces:
        rows = slice(prompt if prompt > 0 else None)
        prompt -= len(ids)
        yield Choices(ids[rows], weights[rows])


def expert_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in text_modules(model).items() if uses_the_interface(module)}


@dataclass
class OwnChoices:
    """What one layer of a reference would have chosen, and from which logits if its router shows them."""

    calls_ids: list[Tensor] = field(default_factory=list)  # This and the next have an entry for each call.
    calls_logits: list[Tensor] = field(default_factory=list)

    @property
    def ids(self) -> Tensor:
        return torch.cat(self.calls_ids)

    def follow(self, wanted: Choices, _: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """A token whose experts differ from ours takes ours. The others keep their own weights, which so check ours."""
        x, ids, weights = arguments
        start = sum(map(len, self.calls_ids))
        our_ids, our_weights = (each[start : start + len(ids)] for each in wanted)
        self.calls_ids.append(ids)
        agrees = _agree(ids, our_ids)[:, None]
        return x, ids.where(agrees, our_ids), weights.where(agrees, our_weights.to(weights.dtype))

    def keep_logits(self, experts: int, _: nn.Module, __: Any, output: Any) -> None:
        floats = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point())
        self.calls_logits += [leaf.reshape(-1, experts) for leaf in floats if leaf.shape[-1] == experts][:1]

    def clear_flips(self, ids: Tensor) -> Tensor:
        """The tokens for which `ids` differ from these, though the logits show no near tie."""
        differs = ~_agree(self.ids, ids)
        if len(self.calls_logits) != len(self.calls_ids):
            return differs
        logits = torch.cat(self.calls_logits)
        last = logits.shape[1] - 1
        mine, theirs = (logits.gather(1, each.clamp(0, last)).sort().values for each in (self.ids, ids))
        return differs & ((mine - theirs).abs().amax(1) > _NEAR * logits.abs().amax(1))


@contextmanager
def following(model: nn.Module, ours: dict[str, Choices]) -> Iterator[list[OwnChoices]]:
    """Within this, the model routes as we did."""
    layers = [OwnChoices() for _ in ours]
    with ExitStack() as hooks:
        for (name, wanted), own in zip(ours.items(), layers, strict=True):
            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(partial(own.follow, wanted)))
            block = name.rpartition(".")[0]
            for sibling, router in model.get_submodule(block).named_children():
                if is_router(model, f"{block}.{sibling}"):
                    hooks.enter_context(router.register_forward_hook(partial(own.keep_logits, sizes_of(module)[0])))
        yield layers


def _agree(ids: Tensor, others: Tensor) -> Tensor:
    return (ids.sort().values == others.sort().values).all(1)


def count_flips(ours: dict[str, Choices], stock: list[OwnChoices], exact: list[OwnChoices]) -> dict[str, int]:
    """A choice is that of one token in one layer."""
    layers = list(zip(ours.values(), stock, exact, strict=True))
    return {
        "choices": sum(len(wanted.ids) for wanted in exact),
        "flipped": sum(int((~_agree(wanted.ids, mine.ids)).sum()) for mine, _, wanted in layers),
        "clearly_ours": sum(int(wanted.clear_flips(mine.ids).sum()) for mine, _, wanted in layers),
        "clearly_stock": sum(int(wanted.clear_flips(theirs.ids).sum()) for _, theirs, wanted in layers),
    }


def are_near_ties(flips: dict[str, int]) -> bool:
    return flips["clearly_ours"] <= _FLIPS_OVER_STOCKS * flips["clearly_stock"] + max(
        1, _SPARE_SHARE * flips["choices"]
    )
