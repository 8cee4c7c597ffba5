"""Presents the tensors of a layer's experts as those of two tall linear layers, which then load as any other does.

A checkpoint holds each expert's projections as layers of their own, or all the experts in one tensor, as gpt-oss does.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_rocm._runtime.dtypes import dtype_name
from vllm_rocm._transformers import experts
from vllm_rocm._transformers.expert_gates import gate_of
from vllm_rocm._transformers.layouts import Layout, Mxfp4Layout
from vllm_rocm._transformers.matching import Names, Stored, drop_zero_bias
from vllm_rocm._transformers.quantizer import Recipe, staged_name
from vllm_rocm._transformers.schemes import Scheme
from vllm_rocm._transformers.stored import StoredTensor
from vllm_rocm._weights import mxfp4
from vllm_rocm._weights.quantized import QuantizedWeight

# The layers that make up a projection of one expert, under each of the namings in use.
LAYERS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)),
    "down_proj": (("down_proj",), ("w2",)),
}

_OF_ONE_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.(\w+)\.(\w+)")
_OF_ALL_EXPERTS = re.compile(r"(.*\bexperts)\.(?:gate_up|down)_proj(?:_blocks|_scales)?")
_COLUMN_GROUPS = ("g_idx", "weight_g_idx")


class _Projection(NamedTuple):
    """One projection of a module of the model, and where the checkpoint has it."""

    name: str  # The module's.
    module: Any
    attribute: str
    prefix: str  # The module's name in the checkpoint.
    layers: dict[str, dict[str, None]]  # The names of the parts that some expert has, for each of its layers.

    @property
    def key(self) -> str:
        return f"{self.prefix}.{self.attribute}"

    @property
    def shape(self) -> tuple[int, int, int]:
        return experts.sizes_of(self.module)[0], *experts.expert_shape(self.module, self.attribute)

    def stems(self) -> list[str]:
        """The stored layers whose rows it has, in their order. It is empty unless each expert has layers of its own."""
        layers = next((names for names in LAYERS[self.attribute] if names[0] in self.layers), ())
        return [f"{self.prefix}.{expert}.{layer}" for expert in range(self.shape[0]) for layer in layers]

    def parts(self) -> list[str]:
        names = (name for layers in LAYERS[self.attribute] for name in layers)
        return list(dict.fromkeys(part for name in names for part in self.layers.get(name, ())))


def _projections(model: Any, stored: Stored) -> Iterator[_Projection]:
    found: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for key in stored:
        if match := _OF_ONE_EXPERT.fullmatch(key):
            found[match[1]][match[2]][match[3]] = None
        elif match := _OF_ALL_EXPERTS.fullmatch(key):
            found.setdefault(match[1], defaultdict(dict))
    names = Names(model)
    modules = {name: module for name, module in model.named_modules() if experts.uses_the_interface(module)}
    for prefix, layers in found.items():
        (target, *_), _ = names.targets_of(f"{prefix}.down_proj")
        if (name := target.removesuffix(".down_proj")) in modules:
            for attribute in experts.PROJECTIONS:
                if attribute in modules[name]._parameters:
                    yield _Projection(name, modules[name], attribute, prefix, dict(layers))


def packed_experts(model: Any, stored: Stored, scheme: Scheme) -> dict[str, Recipe]:
    """The quantized projections. In `stored`, their tensors give way to ones that join them when they are read."""
    recipes: dict[str, Recipe] = {}
    for projection in list(_projections(model, stored)):
        stems = projection.stems()
        if f"{projection.key}_blocks" in stored:
            layout: Layout | None = Mxfp4Layout()
        else:
            layout = next(filter(None, (scheme.layout_of(_blanks(stored, projection, stem)) for stem in stems)), None)
        if layout is None:
            continue
        if reason := experts.why_experts_stay(projection.module):
            raise ValueError(f"{projection.prefix} is quantized, which is unsupported where {reason}")
        parts = _joined(stored, projection, layout) if stems else _from_blocks(stored, projection)
        count, m, k = projection.shape
        recipes |= _offered(stored, projection, parts, functools.partial(_convert, layout, count * m, k))
    return recipes


def rounded_experts(
    model: Any, stored: Stored, converts: Mapping[str, Callable[..., QuantizedWeight]]
) -> dict[str, Recipe]:
    """The same for the dense projections that are to be rounded, so that they are never all in memory.

    `converts` has each one's rounding, by the name of its slot. This leaves those that transformers must convert in
    some other way, or must refuse.
    """
    recipes: dict[str, Recipe] = {}
    names = Names(model)
    for projection in list(_projections(model, stored)):
        if (convert := converts.get(f"{projection.name}.{projection.attribute}")) is None:
            continue
        count, m, k = projection.shape
        parameter = getattr(projection.module, projection.attribute)
        if keys := [f"{stem}.weight" for stem in projection.stems()]:
            shape: tuple[int, ...] = (count * m // len(keys), k)
            is_plain = not _is_interleaved(projection)
        else:
            keys = [projection.key]
            shape = tuple(parameter.shape)
            is_plain = not names.targets_of(projection.key)[1]
        if is_plain and all(
            key in stored and stored[key].shape == shape and stored[key].dtype.itemsize > 1 for key in keys
        ):
            is_transposed = len(shape) == 3 and projection.module.is_transposed
            read = functools.partial(_dense_rows, [stored.pop(key) for key in keys], is_transposed, parameter.dtype)
            weight = StoredTensor(projection.key, (count * m, k), parameter.dtype, read)
            recipes |= _offered(stored, projection, {"weight": weight}, convert)
    return recipes


def _dense_rows(tensors: Sequence[StoredTensor], is_transposed: bool, dtype: torch.dtype) -> Tensor:
    pieces = (tensor.read().to(dtype) for tensor in tensors)
    return torch.cat([(piece.mT if is_transposed else piece).flatten(0, -2) for piece in pieces])


def _offered(
    stored: Stored, projection: _Projection, parts: Stored, convert: Callable[..., QuantizedWeight]
) -> dict[str, Recipe]:
    name = staged_name(projection.name, projection.attribute)
    stored |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return {name: Recipe({part: tensor.blank() for part, tensor in parts.items()}, convert)}


def _convert(layout: Layout, m: int, k: int, /, **tensors: Tensor) -> QuantizedWeight:
    weight = layout.convert(m, k, **tensors)
    if getattr(weight._tensors(), "order", None) is not None:
        raise ValueError("it has act-order, which is unsupported for experts")
    return weight


def _is_interleaved(projection: _Projection) -> bool:
    """Whether the module mixes the rows of a gate and an up that the checkpoint holds apart."""
    gate = gate_of(projection.module, experts.sizes_of(projection.module)[2])
    return len(projection.stems()) > projection.shape[0] and gate is not None and gate.interleaved


def _blanks(stored: Stored, projection: _Projection, stem: str) -> dict[str, Tensor]:
    return {part: stored[f"{stem}.{part}"].blank() for part in projection.parts() if f"{stem}.{part}" in stored}


def _joined(stored: Stored, projection: _Projection, layout: Layout) -> Stored:
    stems = projection.stems()
    count, rows, k = projection.shape
    m = count * rows // len(stems)
    if _is_interleaved(projection):
        raise ValueError(f"{projection.prefix} holds the gate apart from up, which is unsupported for this model")
    first = _blanks(stored, projection, stems[0])
    layout.check(stems[0], m, k, layout.parts_in(stems[0], first))
    for stem in stems:
        drop_zero_bias(stored, stem)
    joined = {}
    for part in projection.parts():
        if part not in (*layout.required, *layout.optional):
            continue
        tensors = _alike(stored, [f"{stem}.{part}" for stem in stems])
        if part == "weight_shape":
            _require_stated_shapes(tensors, m, k)
        elif part in _COLUMN_GROUPS:
            joined[part] = _shared_groups(tensors)
        else:
            joined[part] = _stacked(tensors, functools.partial(layout.stacked, part, m=m, k=k))
    return joined


def _alike(stored: Stored, keys: Sequence[str]) -> list[StoredTensor]:
    if missing := next((key for key in keys if key not in stored), None):
        raise ValueError(f"the tensor {missing} is missing; the experts of a layer must all be stored alike")
    first, *others = tensors = [stored.pop(key) for key in keys]
    if odd := next((other for other in others if (other.shape, other.dtype) != (first.shape, first.dtype)), None):
        raise ValueError(
            f"{odd.name} differs from {first.name} in its shape or dtype, which is unsupported for experts"
        )
    return tensors


def _stacked(tensors: Sequence[StoredTensor], join: Callable[[list[Tensor]], Tensor]) -> StoredTensor:
    name = f"{tensors[0].name} and its like"
    try:
        blank = join([tensors[0].blank()] * len(tensors))
    except (ValueError, RuntimeError, IndexError) as error:
        raise ValueError(f"{name} can't be joined: {error}") from None
    return StoredTensor(name, tuple(blank.shape), blank.dtype, lambda: join([tensor.read() for tensor in tensors]))


def _require_stated_shapes(tensors: Sequence[StoredTensor], m: int, k: int) -> None:
    for tensor in tensors:
        if tensor.shape != (2,) or tensor.read().tolist() != [m, k]:
            raise ValueError(f"{tensor.name} is not {[m, k]}, which config.json gives it")


def _shared_groups(tensors: Sequence[StoredTensor]) -> StoredTensor:
    """With act-order, each expert would need the columns of x in an order of its own."""
    in_order = tensors[0].read().sort().values
    if odd := next((tensor for tensor in tensors if not torch.equal(tensor.read(), in_order)), None):
        raise ValueError(f"{odd.name} has act-order, which is unsupported for experts")
    return tensors[0]


def _from_blocks(stored: Stored, projection: _Projection) -> Stored:
    count, m, k = projection.shape
    groups = (count, m, k // mxfp4.GROUP)
    parts = {}
    for part, suffix, shape in (("weight_packed", "blocks", (*groups, 16)), ("weight_scale", "scales", groups)):
        if (tensor := stored.pop(f"{projection.key}_{suffix}", None)) is None:
            raise ValueError(f"the tensor {projection.key}_{suffix} is missing")
        if k % mxfp4.GROUP or (tensor.shape, tensor.dtype) != (shape, torch.uint8):
            got = f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
            raise ValueError(f"{tensor.name} is {got}, and config.json gives it uint8 {list(shape)}")
        flat = count * m, math.prod(shape[2:])
        parts[part] = StoredTensor(tensor.name, flat, tensor.dtype, functools.partial(_reshaped, tensor, flat))
    return parts


def _reshaped(tensor: StoredTensor, shape: tuple[int, int]) -> Tensor:
    return tensor.read().reshape(shape)
