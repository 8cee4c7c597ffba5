"""What every quantized weight format shares: its stored state, and its life as a module."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from vllm_rocm._runtime.torch_internals import version_of
from vllm_rocm._weights.checks import INT32S, largest_magnitude, require
from vllm_rocm._weights.packed import Format, PackedWeight, dense
from vllm_rocm._weights.reads_as_tensor import ReadsAsTensor

Weight = TypeVar("Weight", bound="QuantizedWeight")

_VERSION_KEY = "format_version"


class QuantizedWeight(ReadsAsTensor):
    """An [m, k] matrix of codes and scales."""

    _FORMAT: ClassVar[Format]
    _VERSION: ClassVar[int]
    _FIELDS: ClassVar[tuple[str, ...]]  # The stored tensors. The first holds the codes, a row for each of the matrix's.
    _LARGEST_CODE: ClassVar[int]

    format_version: Tensor
    scales: Tensor
    _range: tuple[int, bool]  # The version of the scales that were measured, and whether a value could overflow fp16.

    def __init__(self, *stored: Tensor) -> None:
        """Takes validated tensors, in the order of `_FIELDS`."""
        super().__init__()
        self.register_buffer(_VERSION_KEY, stored[0].new_full((1,), self._VERSION, dtype=torch.int32))
        for name, tensor in zip(self._FIELDS, stored, strict=True):
            self.register_buffer(name, tensor)
        self._measure_range()

    @classmethod
    def from_state_dict(cls: type[Weight], state: Mapping[str, Tensor], prefix: str = "") -> Weight:
        """Rebuilds a stored weight. It shares the memory of the tensors in `state`, where the kernels can read them.

        Args:
            state: A `state_dict` that holds the weight's entries.
            prefix: What their keys start with, such as "layer.weight.".

        Raises:
            ValueError: if an entry is missing or damaged, or the format version is a later one.
        """
        if (key := prefix + _VERSION_KEY) in state:  # First, since a later version may have other keys.
            stored = require(key, state[key], INT32S, (1,))
            if not stored.is_meta and (version := int(stored)) != cls._VERSION:
                cure = "upgrade vllm_rocm" if version > cls._VERSION else "the file is damaged"
                raise ValueError(f"its format version is {version}, and this release reads {cls._VERSION}; {cure}")
        keys = [prefix + name for name in (_VERSION_KEY, *cls._FIELDS)]
        if missing := [key for key in keys if not isinstance(state.get(key), Tensor)]:
            raise ValueError(f"the state has no tensor {', '.join(missing)}")
        return cls._from_stored(*(state[key] for key in keys[1:]))

    @property
    def shape(self) -> torch.Size:
        """`[m, k]`."""
        return torch.Size((len(self._codes()), self._packed().k))

    @property
    def dtype(self) -> torch.dtype:
        """That of `dequantize()`, which `.to()` never changes."""
        return self.scales.dtype

    @property
    def device(self) -> torch.device:
        """That of all its tensors."""
        return self.scales.device

    def dequantize(self) -> Tensor:
        """Returns the values as a dense `[m, k]` in the weight's `dtype`, with the columns in their original order."""
        return self._dense(None)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.shape)}"

    @classmethod
    def _from_stored(cls: type[Weight], *stored: Tensor) -> Weight:
        return cls(*stored)

    def _packed(self) -> PackedWeight:
        """It is on every eager call, so it reads `_buffers` and spares nn.Module's slow attribute look-up."""
        raise NotImplementedError

    def _with_rows(self: Weight, rows: Tensor) -> Weight:
        """A copy that has these rows, in their order."""
        raise NotImplementedError

    def _codes(self) -> Tensor:
        return getattr(self, self._FIELDS[0])

    def _dense(self, dtype: torch.dtype | None) -> Tensor:
        return self._packed().dequantize(dtype or self.dtype)

    def _largest_scale(self) -> float:
        return largest_magnitude(self.scales)

    def _measure_range(self) -> None:
        largest = 0.0 if self.scales.is_meta else self._largest_scale() * self._LARGEST_CODE
        self._range = version_of(self.scales), largest > torch.finfo(torch.float16).max

    @property
    def _exceeds_fp16(self) -> bool:
        """It is kept so that no call waits for the device, but for the first after a write to the scales."""
        scales: Any = self._buffers["scales"]
        if not torch.compiler.is_compiling() and version_of(scales) != self._range[0]:
            self._measure_range()
        return self._range[1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._measure_range()

    def _apply(self: Weight, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Weight:
        """A cast of the model, by `.half()`, `.to()` or `.type()`, would destroy the codes and round the scales."""

        def without_cast(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        exceeds_fp16 = self._exceeds_fp16
        super()._apply(without_cast, recurse)
        self._range = version_of(self.scales), exceeds_fp16 and not self.scales.is_meta
        return self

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
        """All or nothing. The stored weight must have this one's shape, and brings its own layout of scales."""
        present = [key for key in state_dict if key.startswith(prefix)]
        unexpected_keys += [key for key in present if key[len(prefix) :] not in self._buffers]
        if not present:
            missing_keys += [prefix + name for name in self._buffers]
            return
        try:
            loaded = self.from_state_dict(state_dict, prefix)
            require(self._FIELDS[0], loaded._codes(), (self._codes().dtype,), tuple(self._codes().shape))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{self._FORMAT.label} weight {prefix[:-1]}: {error}")
            return
        for name, tensor in loaded.named_buffers(remove_duplicate=False):
            mine = self.get_buffer(name)
            if local_metadata.get("assign_to_params_buffers"):
                setattr(self, name, tensor)
            elif (mine.shape, mine.dtype) == (tensor.shape, tensor.dtype):
                mine.copy_(tensor)  # A captured graph keeps working.
            else:
                setattr(self, name, tensor.to(mine.device, copy=True))
        self._measure_range()


def as_packed(weight: Tensor | QuantizedWeight) -> PackedWeight:
    return dense(weight) if isinstance(weight, Tensor) else weight._packed()
