"""Spreads a model over the devices of a `device_map`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from vllm_rocm._transformers.gguf.plan import Transfer
from vllm_rocm._weights.block.gguf_blocks import held_bytes

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")

Places = dict[str, torch.device]  # By a module's name, which is empty for the whole model.


def places_of(device_map: Any, skeleton: Any, transfers: list[Transfer]) -> Places:
    """`skeleton` is spoilt if the accelerate library has to measure it."""
    if device_map in _STRATEGIES:
        device_map = _inferred(device_map, skeleton, transfers)
    named = device_map if isinstance(device_map, Mapping) else {"": device_map}
    kinds = {"disk" if place == "disk" else _device(place).type for place in named.values()}
    if "disk" in kinds or len(kinds) > 1:
        where = "the disk" if "disk" in kinds else "the CPU"
        raise ValueError(f"device_map leaves part of it on {where}, and packed weights can't be offloaded")
    places = {name: _device(place) for name, place in named.items()}
    for transfer in transfers:
        device_of(transfer.key, places)
    return places


def device_of(key: str, places: Places) -> torch.device:
    owners = [name for name in places if f"{key}.".startswith(f"{name}.") or not name]
    if not owners:
        raise ValueError(f"device_map gives {key} no device")
    return places[max(owners, key=len)]


def connect(model: Any, places: Places) -> None:
    """Makes activations follow the layers from card to card."""
    if len(set(places.values())) > 1:
        from accelerate import dispatch_model

        dispatch_model(model, places, skip_keys=model._skip_keys_device_placement)


def packed_bytes(transfer: Transfer) -> int:
    parts = transfer.packed_parts()
    m, k = transfer.matrix_shape
    return sum(held_bytes(part.tensors[0].type, m // len(parts), k) for part in parts)


def _device(place: Any) -> torch.device:
    try:
        return torch.empty(0, device=place).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"device_map names {place!r}, which is no device here: {error}") from None


def _inferred(strategy: str, skeleton: Any, transfers: list[Transfer]) -> Mapping[str, Any]:
    from accelerate import infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    for transfer in transfers:
        if size := packed_bytes(transfer):
            skeleton.get_parameter(transfer.key).requires_grad_(False).data = nn.Parameter(
                torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False
            )
    whole = list(skeleton._no_split_modules)
    memory = None
    if strategy != "sequential":
        memory = get_balanced_memory(skeleton, no_split_module_classes=whole, low_zero=strategy == "balanced_low_0")
    return infer_auto_device_map(skeleton, max_memory=memory, no_split_module_classes=whole)
