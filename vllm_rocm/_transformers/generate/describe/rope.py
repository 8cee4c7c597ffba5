"""How a family's rotary module is called, and what else its attention takes for each position."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

UNROTATED = -1  # The rotation of a layer without RoPE, in a family whose `Rope.extra` is `no_rotation`.


def no_rotation(config: Any, positions: Tensor) -> Tensor:
    """The cosine and the sine of one pair that turns by nothing."""
    return torch.nn.functional.pad(torch.ones_like(positions, dtype=torch.float32)[..., None], (0, 1))


@dataclass(frozen=True)
class Rope:
    by_layer_type: bool = False  # Each type of layer has angles of its own.
    repeats_angles: bool = True  # It gives each angle twice, once for each member of a pair.
    has_three_axes: bool = False  # A position has a time, a height and a width.
    # From the text config and `[sequences, tokens]` positions to some floats for each. They follow the angles.
    extra: Callable[[Any, Tensor], Tensor | None] | None = None

    def layer_types(self, config: Any) -> list[str | None]:
        """One entry for each of the model's rotations."""
        return sorted(set(config.layer_types)) if self.by_layer_type else [None]


PLAIN = Rope()
BY_LAYER_TYPE = Rope(by_layer_type=True)
THREE_AXES = Rope(has_three_axes=True)


def rotation_by_layer_type(module: Any, config: Any) -> int:
    return BY_LAYER_TYPE.layer_types(config).index(config.layer_types[module.layer_idx])
