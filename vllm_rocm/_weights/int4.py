"""The int4 weight format, which docs/int4.md describes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._weights import int4_packing, nibbles
from vllm_rocm._weights.checks import FLOATS, INT32S, require, require_groups
from vllm_rocm._weights.reads_as_tensor import ReadsAsTensor

FORMAT_VERSION = 1


class Int4Tensors(NamedTuple):
    packed: Tensor  # int32 [m, k / 8]
    scales: Tensor  # [m, groups]
    zeros: Tensor | None  # int32 [m / 8, groups]; None means 8
    order: Tensor | None  # int32 [k]: the original column of each packed column

    @property
    def k(self) -> int:
        return 8 * self.packed.shape[1]

    @property
    def group_size(self) -> int:
        return self.k // self.scales.shape[1]

    def rows(self, slab: slice) -> "Int4Tensors":
        zeros = None if self.zeros is None else self.zeros[nibbles.words_of(slab)]
        return Int4Tensors(self.packed[slab], self.scales[slab], zeros, self.order)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Each value is exact in fp32 and then rounded once."""
        m = len(self.packed)
        dense = torch.empty(m, self.k, dtype=dtype, device=self.packed.device)
        for slab in nibbles.slabs(m, self.k):
            packed, scales, zeros, _ = self.rows(slab)
            steps = nibbles.unpack(packed, nibbles.EVEN_FIRST).unflatten(1, (-1, self.group_size)).float()
            steps = steps - (8 if zeros is None else nibbles.unpack_zeros(zeros, len(packed))[..., None])
            dense[slab] = (steps * scales[..., None]).flatten(1)
        return dense if self.order is None else dense[:, self.order.argsort()]


_KEYS = ("format_version", *Int4Tensors._fields)


def validated(tensors: Int4Tensors) -> Int4Tensors:
    packed = require("packed", tensors.packed, INT32S, (None, None))
    m = len(packed)
    k = tensors.k
    scales = require("scales", tensors.scales, FLOATS, (m, None))
    require_groups(k, scales.shape[1])
    zeros = None if tensors.zeros is None else require("zeros", tensors.zeros, INT32S, (-(-m // 8), scales.shape[1]))
    order = None if tensors.order is None else require("order", tensors.order, INT32S, (k,))
    if len(devices := {str(t.device) for t in (packed, scales, zeros, order) if t is not None}) > 1:
        raise ValueError(f"the tensors of an int4 weight are on different devices: {', '.join(sorted(devices))}")
    if not packed.is_meta:
        if not scales.isfinite().all():
            raise ValueError("scales holds NaN or infinity")
        if order is not None and not torch.equal(order.sort().values, torch.arange(k).to(order)):
            raise ValueError(f"order is not a permutation of the {k} columns")
    zeros, order = (None if t is None else t.contiguous() for t in (zeros, order))
    return Int4Tensors(packed.contiguous(), scales.contiguous(), zeros, order)


class Int4Weight(ReadsAsTensor):
    """An [m, k] matrix of 4-bit values with a scale, and optionally a zero point, for each group of a row.

    Make one with a `from_*` method. It is a module, so it moves with `.to()` and lives in its parent's `state_dict`.
    """

    format_version: Tensor
    packed: Tensor
    scales: Tensor
    zeros: Tensor  # These two are empty when absent, so that a key lost from a file can't pass for one never there.
    order: Tensor

    def __init__(self, _tensors: Int4Tensors) -> None:
        super().__init__()
        for name, tensor in _stored(validated(_tensors)).items():
            self.register_buffer(name, tensor)

    @classmethod
    def from_float(
        cls, weight: Tensor, group_size: int = 128, symmetric: bool = False, *, least_error: bool = False
    ) -> "Int4Weight":
        """Quantizes a matrix, rounding to nearest.

        Args:
            weight: `[m, k]` finite floats, with k a multiple of 8.
            group_size: A power of two from 8 up that divides k. k itself, or -1, means a whole row.
            symmetric: Fixes every zero point at 8.
            least_error: Tries narrower ranges for each group, which clip its extremes, and keeps the one with the
                least squared error. Without it, a group's range spans all its values.

        Raises:
            ValueError: if the shape, the dtype or the group size does not fit, or a value is not finite.
        """
        return cls(Int4Tensors(*int4_packing.from_float(weight, group_size, symmetric, least_error)))

    @classmethod
    def from_gptq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None = None, v2: bool = False
    ) -> "Int4Weight":
        """Converts a 4-bit GPTQ layer, without loss.

        Args:
            qweight: int32 `[k / 8, m]`.
            qzeros: int32 `[groups, m / 8]`.
            scales: Floats, `[groups, m]`.
            g_idx: `[k]`, each column's group, for a layer with act-order.
            v2: Whether zero points are stored as they are. Version 1 stores one less.

        Raises:
            ValueError: if a shape or a dtype does not fit, the groups are ragged, or a scale is not finite.
        """
        return cls(Int4Tensors(*int4_packing.from_gptq(qweight, qzeros, scales, g_idx, v2)))

    @classmethod
    def from_awq(cls, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> "Int4Weight":
        """Converts a 4-bit AWQ layer in the GEMM layout, without loss.

        Args:
            qweight: int32 `[k, m / 8]`.
            qzeros: int32 `[groups, m / 8]`.
            scales: Floats, `[groups, m]`.

        Raises:
            ValueError: as `from_gptq` does.
        """
        return cls(Int4Tensors(*int4_packing.from_awq(qweight, qzeros, scales)))

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        g_idx: Tensor | None = None,
    ) -> "Int4Weight":
        """Converts a 4-bit pack-quantized layer of compressed-tensors, without loss.

        Args:
            weight_packed: int32 `[m, k / 8]`.
            weight_scale: Floats, `[m, groups]`.
            weight_zero_point: int32 `[m / 8, groups]`, or None for a symmetric layer.
            g_idx: `[k]`, each column's group, for a layer with act-order.

        Raises:
            ValueError: as `from_gptq` does.
        """
        packed = int4_packing.from_compressed_tensors(weight_packed, weight_scale, weight_zero_point, g_idx)
        return cls(Int4Tensors(*packed))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> "Int4Weight":
        """Rebuilds a stored weight. It shares the memory of the tensors in `state`.

        Args:
            state: A `state_dict` that holds the weight's entries.
            prefix: What their keys start with, such as "layer.weight.".

        Raises:
            ValueError: if an entry is missing or damaged, or the format version is a later one.
        """
        return cls(_read(state, prefix))

    @property
    def shape(self) -> torch.Size:
        """`[m, k]`."""
        return torch.Size((len(self.packed), 8 * self.packed.shape[1]))

    @property
    def group_size(self) -> int:
        """The columns that share a scale."""
        return self._tensors().group_size

    @property
    def dtype(self) -> torch.dtype:
        """That of the scales, which `.to()` never changes."""
        return self.scales.dtype

    @property
    def device(self) -> torch.device:
        """That of all its tensors."""
        return self.packed.device

    def dequantize(self) -> Tensor:
        """Returns the values as a dense `[m, k]` in the scales' dtype, with the columns in their original order."""
        return self._tensors().dequantize(self.dtype)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.shape)}, group_size={self.group_size}, scales={self.dtype}"

    def _dense(self, dtype: torch.dtype | None) -> Tensor:
        return self._tensors().dequantize(dtype or self.dtype)

    def _tensors(self) -> Int4Tensors:
        held: Any = self._buffers  # Spares every eager call nn.Module's slow attribute look-up.
        zeros = held["zeros"]
        order = held["order"]
        return Int4Tensors(
            held["packed"], held["scales"], zeros if zeros.numel() else None, order if order.numel() else None
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Int4Weight":
        """A cast of the model, by `.half()`, `.to()` or `.type()`, would destroy the words and round the scales."""

        def without_cast(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(without_cast, recurse)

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
            tensors = validated(_read(state_dict, prefix))
            require("packed", tensors.packed, (torch.int32,), tuple(self.packed.shape))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"int4 weight {prefix[:-1]}: {error}")
            return
        for name, tensor in _stored(tensors).items():
            mine = self.get_buffer(name)
            if local_metadata.get("assign_to_params_buffers"):
                setattr(self, name, tensor)
            elif (mine.shape, mine.dtype) == (tensor.shape, tensor.dtype):
                mine.copy_(tensor)  # A captured graph keeps working.
            else:
                setattr(self, name, tensor.to(mine.device, copy=True))


def _stored(tensors: Int4Tensors) -> dict[str, Tensor]:
    stored = (
        tensors.packed.new_full((1,), FORMAT_VERSION),
        *(tensors.packed.new_empty(0) if t is None else t for t in tensors),
    )
    return dict(zip(_KEYS, stored, strict=True))


def _read(state: Mapping[str, Tensor], prefix: str) -> Int4Tensors:
    if (key := prefix + "format_version") in state:  # First, since a later version may have other keys.
        stored = require(key, state[key], (torch.int32,), (1,))
        if not stored.is_meta and (version := int(stored)) != FORMAT_VERSION:
            cure = "upgrade vllm_rocm" if version > FORMAT_VERSION else "the file is damaged"
            raise ValueError(f"its format version is {version}, and this release reads {FORMAT_VERSION}; {cure}")
    if missing := [prefix + key for key in _KEYS if not isinstance(state.get(prefix + key), Tensor)]:
        raise ValueError(f"the state has no tensor {', '.join(missing)}")
    packed, scales, zeros, order = (state[prefix + key] for key in Int4Tensors._fields)
    return Int4Tensors(packed, scales, zeros if zeros.numel() else None, order if order.numel() else None)
