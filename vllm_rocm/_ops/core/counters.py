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
