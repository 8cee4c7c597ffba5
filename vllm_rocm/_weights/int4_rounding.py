"""Chooses the scale and zero point of each group of floats, and rounds the group to them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# What the search multiplies each end of a group's range by.
_SHRINKS = (0.96, 0.92, 0.88, 0.84, 0.8)


class Grid(NamedTuple):
    """The values of each group are `(code - zero) * scale`. Both tensors are `[rows, groups, 1]`."""

    scale: Tensor  # 16 bits
    zero: Tensor  # fp32
    largest_code: int = 15

    def codes(self, groups: Tensor) -> Tensor:
        return self._steps(groups).add_(self.zero)

    def squared_error(self, groups: Tensor, unit: Tensor) -> Tensor:
        """In units of `unit`, so that the squares neither overflow nor vanish."""
        error = self._steps(groups).mul_(self.scale.float()).sub_(groups).div_(unit)
        return error.square_().sum(-1, keepdim=True)

    def _steps(self, groups: Tensor) -> Tensor:
        step = _step(self.scale)
        # Next to the dtype's largest value, the nearest step may lie beyond it.
        max_steps = (torch.finfo(self.scale.dtype).max / step).floor()
        lowest = torch.maximum(-self.zero, -max_steps)
        highest = torch.minimum(self.largest_code - self.zero, max_steps)
        return (groups / step).round_().clamp_(lowest, highest)


def full_grid(groups: Tensor, dtype: torch.dtype, symmetric: bool, bits: int = 4) -> Grid:
    """Spans each group's values, and zero."""
    return _grid(_range(groups), dtype, symmetric, 2**bits - 1)


def least_error_grid(groups: Tensor, dtype: torch.dtype, symmetric: bool) -> Grid:
    """Searches one end of the range and then the other. No group ends with more error than `full_grid` gives it."""
    ends = list(_range(groups))
    best = _grid(ends, dtype, symmetric)
    unit = _step(best.scale)
    best_error = best.squared_error(groups, unit)
    for side in (0, 1):
        full_end = ends[side]
        for shrink in _SHRINKS:
            trial_ends = list(ends)
            trial_ends[side] = full_end * shrink
            trial = _grid(trial_ends, dtype, symmetric)
            error = trial.squared_error(groups, unit)
            better = error < best_error
            best = Grid(trial.scale.where(better, best.scale), trial.zero.where(better, best.zero))
            best_error = error.where(better, best_error)
            ends[side] = trial_ends[side].where(better, ends[side])
    return best


def _range(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)


def _grid(ends: Sequence[Tensor], dtype: torch.dtype, symmetric: bool, top: int = 15) -> Grid:
    """`top` is the largest code."""
    low, high = ends
    scale = _rounded_up(torch.maximum(-low, high) / (top / 2) if symmetric else high / top - low / top, dtype)
    zero = torch.full_like(low, (top + 1) // 2) if symmetric else (-low / _step(scale)).round().clamp(0, top)
    return Grid(scale, zero, top)


def _step(scale: Tensor) -> Tensor:
    """A group of zeros has a scale of 0, which nothing may divide by."""
    return torch.where(scale > 0, scale.float(), 1.0)


def _rounded_up(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A scale rounded down would clip its group's extremes."""
    nearest = values.to(dtype)
    return (nearest.view(torch.int16) + (nearest.float() * (1 + 2**-20) < values)).view(dtype)
