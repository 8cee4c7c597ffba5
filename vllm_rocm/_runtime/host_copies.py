"""Lets a copy on the host stand for a card's tensor in what `torch.save` writes."""

from typing import Any

import torch
from torch import Tensor

_DEVICE = "vllm_rocm_device"  # An attribute of a storage.
_PRIORITY = 7  # torch's own tagger for the host has 10.


def saved_as_on(device: torch.device, tensor: Tensor) -> Tensor:
    """Marks the tensor, so that `torch.load` puts it on `device`, or where `map_location` sends that."""
    setattr(tensor.untyped_storage(), _DEVICE, str(device))
    return tensor


def _location_of(storage: Any) -> str | None:
    return getattr(storage, _DEVICE, None)


torch.serialization.register_package(_PRIORITY, _location_of, lambda storage, location: None)
