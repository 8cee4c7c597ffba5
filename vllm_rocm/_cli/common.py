"""What the commands share: where to run, options and failure."""

import enum
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, NoReturn

import torch
import typer

from vllm_rocm import _cards, _library

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Simulate = Annotated[
    list[str] | None, typer.Option("--simulate", metavar="ARCH", help="Run on the CPU as this arch. May be repeated.")
]


class Half(str, enum.Enum):
    float16 = "float16"
    bfloat16 = "bfloat16"

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.value)


def fail(message: str) -> NoReturn:
    typer.echo(f"vllm-rocm: {message}", err=True)
    raise typer.Exit(1)


@dataclass(frozen=True)
class Place:
    """A GPU, or the CPU as one arch."""

    device: str
    arch: str
    label: str

    def entered(self) -> AbstractContextManager[None]:
        return _cards.simulate(self.arch) if self.device == "cpu" else nullcontext()


def places(simulate: Sequence[str] | None, without_gpu: Sequence[str]) -> list[Place]:
    """What was asked for; else the GPU; else the simulator as each of `without_gpu`."""
    if not simulate and _cards.simulation.card:
        simulate = [_cards.simulation.card.arch.id]
    if not simulate and _library.TARGET in ("hip", "cuda"):
        if not torch.cuda.is_available():
            fail(
                f"this is a {_library.TARGET} build, and torch {torch.__version__} sees no GPU. Install a torch for "
                "your card, or reinstall vllm_rocm with VLLM_ROCM_TARGET=sim to run on the CPU."
            )
        card = _cards.gpu(torch.cuda.current_device())
        if isinstance(card, str):
            fail(f"{card}. Reinstall it with your card's arch in PYTORCH_ROCM_ARCH.")
        return [Place("cuda", card.arch.id, f"{card.name} ({card.arch.id})")]
    found = []
    for name in simulate or without_gpu:
        try:
            with _cards.simulate(name):
                found.append(Place("cpu", _cards.plain_name(name), f"simulated {_cards.plain_name(name)}"))
        except (ValueError, RuntimeError) as error:
            raise typer.BadParameter(str(error), param_hint="--simulate") from None
    return found
