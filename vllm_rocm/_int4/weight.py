"""`Int4Weight`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._int4 import converters
from vllm_rocm._int4.parts import Parts, require, validated

FORMAT_VERSION = 1
_KEYS = ("format_version", *Parts._fields)


class Int4Weight(nn.Module):
    """An [m, k] matrix of 4-bit values with a scale, and optionally a zero point, for each group of a row.

    Make one with a `from_*` method. It is a module, so it moves with `.to()` and lives in its parent's `state_dict`.
    """

    format_version: Tensor
    packed: Tensor
    scales: Tensor
    zeros: Tensor  # These two are empty when absent, so that a key lost from a file can't pass for one never there.
    order: Tensor

    def __init__(self, _parts: Parts) -> None:
        super().__init__()
        for name, tensor in _stored(validated(_parts)).items():
            self.register_buffer(name, tensor)

    @classmethod
    def from_float(cls, weight: Tensor, group_size: int = 128, symmetric: bool = False) -> "Int4Weight":
        """Rounds to nearest. A `group_size` of -1 means a whole row."""
        return cls(converters.from_float(weight, group_size, symmetric))

    @classmethod
    def from_gptq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None = None, v2: bool = False
    ) -> "Int4Weight":
        return cls(converters.from_gptq(qweight, qzeros, scales, g_idx, v2))

    @classmethod
    def from_awq(cls, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> "Int4Weight":
        return cls(converters.from_awq(qweight, qzeros, scales))

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        g_idx: Tensor | None = None,
    ) -> "Int4Weight":
        return cls(converters.from_compressed_tensors(weight_packed, weight_scale, weight_zero_point, g_idx))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> "Int4Weight":
        """The weight whose `state_dict` entries start with `prefix`. It shares their memory."""
        return cls(_read(state, prefix))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.packed), 8 * self.packed.shape[1]))

    @property
    def group_size(self) -> int:
        return self._parts().group_size

    @property
    def dtype(self) -> torch.dtype:
        """That of the scales, which `.to()` never changes."""
        return self.scales.dtype

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def dequantize(self) -> Tensor:
        """[m, k] in the scales' dtype, with the columns in their original order."""
        return self._parts().dequantize(self.dtype)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.shape)}, group_size={self.group_size}, scales={self.dtype}"

    def _parts(self) -> Parts:
        held: Any = self._buffers  # Spares every eager call nn.Module's slow attribute look-up.
        zeros, order = held["zeros"], held["order"]
        return Parts(held["packed"], held["scales"], zeros if zeros.numel() else None, order if order.numel() else None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Int4Weight":
        # Casting a model would round the scales. As integers they only move.
        dtype = self.dtype
        self.scales = self.scales.view(torch.int16)
        try:
            return super()._apply(fn, recurse)
        finally:
            self.scales = self.scales.view(dtype)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """All or nothing. The stored weight must have this one's shape, and brings its own groups and dtype."""
        present = [key for key in state_dict if key.startswith(prefix)]
        unexpected_keys += [key for key in present if key[len(prefix) :] not in _KEYS]
        if not present:
            missing_keys += [prefix + key for key in _KEYS]
            return
        try:
            parts = validated(_read(state_dict, prefix))
            require("packed", parts.packed, (torch.int32,), tuple(self.packed.shape))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"int4 weight {prefix[:-1]}: {error}")
            return
        for name, tensor in _stored(parts).items():
            mine = self.get_buffer(name)
            if local_metadata.get("assign_to_params_buffers"):
                setattr(self, name, tensor)
            elif (mine.shape, mine.dtype) == (tensor.shape, tensor.dtype):
                mine.copy_(tensor)  # A captured graph keeps working.
            else:
                setattr(self, name, tensor.to(mine.device, copy=True))


def _stored(parts: Parts) -> dict[str, Tensor]:
    tensors = (
        parts.packed.new_full((1,), FORMAT_VERSION),
        *(parts.packed.new_empty(0) if t is None else t for t in parts),
    )
    return dict(zip(_KEYS, tensors, strict=True))


def _read(state: Mapping[str, Tensor], prefix: str) -> Parts:
    if (key := prefix + "format_version") in state:  # First, since a later version may have other keys.
        stored = require(key, state[key], (torch.int32,), (1,))
        if not stored.is_meta and (version := int(stored)) != FORMAT_VERSION:
            cure = "upgrade vllm_rocm" if version > FORMAT_VERSION else "the file is damaged"
            raise ValueError(f"its format version is {version}, and this release reads {FORMAT_VERSION}; {cure}")
    if missing := [prefix + key for key in _KEYS if not isinstance(state.get(prefix + key), Tensor)]:
        raise ValueError(f"the state has no tensor {', '.join(missing)}")
    packed, scales, zeros, order = (state[prefix + key] for key in Parts._fields)
    return Parts(packed, scales, zeros if zeros.numel() else None, order if order.numel() else None)
