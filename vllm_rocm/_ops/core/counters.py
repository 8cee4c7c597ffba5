"""The counters by which the last workgroup of a launch knows that it is the last, and does the merge.

They are zero between launches. No state outlives an op's call, so its caller owns them. Any launches of one stream may
share them.
"""

import torch
from torch import Tensor

# A launch that needs more has so many workgroups that a second launch costs little beside it.
COUNTERS = 4096


def new_counters(device: torch.device | str) -> Tensor:
    return torch.zeros(COUNTERS, dtype=torch.int32, device=device)


class LazyCounters:
    """For a layer that learns its device from its first call."""

    def __init__(self) -> None:
        self._held: Tensor | None = None

    def on(self, device: torch.device) -> Tensor:
        if self._held is None or self._held.device != device:
            # Made during a capture, they would be zero only once that graph had run. Ops can do without any.
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return torch.empty(0, dtype=torch.int32, device=device)
            self._held = new_counters(device)
        return self._held
