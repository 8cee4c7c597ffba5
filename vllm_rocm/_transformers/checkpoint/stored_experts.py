"""Presents the tensors of a layer's experts as those of two tall linear layers, which then load as any other does.

A checkpoint holds each expert's projections as layers of their own, or `stacked_experts` makes it seem to.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import Transpose

from vllm_rocm._transformers.checkpoint.matching import KeyMapping, drop_zero_bias, require_known_parts
from vllm_rocm._transformers.checkpoint.methods.layouts import Layout
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme
from vllm_rocm._transformers.checkpoint.quantizer import Recipe, staged_name
from vllm_rocm._transformers.checkpoint.stored import Stored, StoredTensor
from vllm_rocm._transformers.layers import experts
from vllm_rocm._transformers.layers.expert_gates import gate_of
from vllm_rocm._weights.quantized import QuantizedWeight

# The layers that make up a projection of one expert, under each of the namings in use.
LAYERS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3"), ("fc1", "fc3"), ("gate_up_proj",)),
    "down_proj": (("down_proj",), ("w2",), ("fc2",)),
}

OF_ONE_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.(\w+)\.(\w+)")
_OF_ALL_EXPERTS = re.compile(r"(.*\bexperts)\.(?:gate_up|down)_proj")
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


def module_name(names: KeyMapping, prefix: str) -> str:
    """The model's name for the experts that the checkpoint calls `prefix`."""
    (target, *_), _ = names.targets_of(f"{prefix}.down_proj")
    return target.removesuffix(".down_proj")


def _projections(model: Any, stored: Stored) -> Iterator[_Projection]:
    found: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for key in stored:
        if match := OF_ONE_EXPERT.fullmatch(key):
            found[match[1]][match[2]][match[3]] = None
        elif match := _OF_ALL_EXPERTS.fullmatch(key):
            found.setdefault(match[1], defaultdict(dict))
    names = KeyMapping(model)
    modules = {name: module for name, module in model.named_modules() if experts.uses_the_interface(module)}
    for prefix, layers in found.items():
        if (name := module_name(names, prefix)) in modules:
            for attribute in experts.PROJECTIONS:
                if attribute in modules[name]._parameters:
                    yield _Projection(name, modules[name], attribute, prefix, dict(layers))


def packed_experts(model: Any, stored: Stored, scheme: Scheme) -> dict[str, Recipe]:
    """The quantized projections. In `stored`, their tensors give way to ones that join them when they are read."""
    recipes: dict[str, Recipe] = {}
    names = KeyMapping(model)
    for projection in list(_projections(model, stored)):
        if not (stems := projection.stems()):
            continue
        layout = next(filter(None, (scheme.layout_of(_blanks(stored, projection, stem)) for stem in stems)), None)
        if layout is None:
            if not names.targets_of(f"{stems[0]}.weight")[1]:  # transformers does not know the experts one by one.
                _join_dense(stored, projection, "weight", projection.attribute)
                _join_biases(stored, projection)
            continue
        if reason := experts.why_experts_stay(projection.module):
            raise ValueError(f"{projection.prefix} is quantized, which is unsupported where {reason}")
        _join_biases(stored, projection)
        count, m, k = projection.shape
        convert = functools.partial(_convert, layout, count * m, k, _interleaved_rows(projection))
        recipes |= _offered(stored, projection, _joined(stored, projection, layout), convert)
    return recipes


def rounded_experts(
    model: Any, stored: Stored, converts: Mapping[str, Callable[..., QuantizedWeight]]
) -> dict[str, Recipe]:
    """The same for the dense projections that are to be rounded, so that they are never all in memory.

    `converts` has each one's rounding, by the name of its slot. This leaves those that transformers must convert in
    some other way, or must refuse.
    """
    recipes: dict[str, Recipe] = {}
    names = KeyMapping(model)
    for projection in list(_projections(model, stored)):
        if (convert := converts.get(f"{projection.name}.{projection.attribute}")) is None:
            continue
        count, m, k = projection.shape
        parameter = getattr(projection.module, projection.attribute)
        is_transposed = False
        if keys := [f"{stem}.weight" for stem in projection.stems()]:
            shape: tuple[int, ...] = (count * m // len(keys), k)
            is_plain = _interleaved_rows(projection) is None
        else:
            keys = [projection.key]
            shape = tuple(parameter.shape)
            steps = names.steps_of(projection.key)
            is_plain = all(map(_turns_where_needed, steps))
            is_transposed = projection.module.is_transposed
            if steps and projection.key in stored and stored[projection.key].shape != shape:
                shape = shape[0], shape[2], shape[1]
                is_transposed = not is_transposed
        if is_plain and all(
            key in stored and stored[key].shape == shape and stored[key].dtype.itemsize > 1 for key in keys
        ):
            read = functools.partial(_dense_rows, [stored.pop(key) for key in keys], is_transposed, parameter.dtype)
            weight = StoredTensor(projection.key, (count * m, k), parameter.dtype, read)
            recipes |= _offered(stored, projection, {"weight": weight}, convert)
    return recipes


def _turns_where_needed(step: Any) -> bool:
    """Qwen3-VL's stacks are published transposed, which transformers tells by their shape."""
    return type(step) is Transpose and step.check_dims and {step.dim0, step.dim1} == {1, 2}


def _dense_rows(tensors: Sequence[StoredTensor], is_transposed: bool, dtype: torch.dtype) -> Tensor:
    pieces = (tensor.read().to(dtype) for tensor in tensors)
    return torch.cat([(piece.mT if is_transposed else piece).flatten(0, -2) for piece in pieces])


def _offered(
    stored: Stored, projection: _Projection, parts: Stored, convert: Callable[..., QuantizedWeight]
) -> dict[str, Recipe]:
    name = staged_name(projection.name, projection.attribute)
    stored |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return {name: Recipe({part: tensor.blank() for part, tensor in parts.items()}, convert)}


def _convert(layout: Layout, m: int, k: int, rows: Tensor | None, /, **tensors: Tensor) -> QuantizedWeight:
    weight = layout.convert(m, k, **tensors)
    if weight._packed().order is not None:
        raise ValueError("it has act-order, which is unsupported for experts")
    return weight if rows is None else weight._format().module(weight._row_major().with_rows(rows.to(weight.device)))


def _interleaved_rows(projection: _Projection) -> Tensor | None:
    """Where the module mixes the rows of a gate and an up that the checkpoint holds apart, the source of each row."""
    count, m, _ = projection.shape
    gate = gate_of(projection.module, experts.sizes_of(projection.module)[2])
    if len(projection.stems()) <= count or gate is None or not gate.interleaved:
        return None
    return torch.arange(count * m, device="cpu").view(count, 2, -1).mT.flatten()


def _join_biases(stored: Stored, projection: _Projection) -> None:
    if projection.module.has_bias and f"{projection.key}_bias" not in stored:
        _join_dense(stored, projection, "bias", f"{projection.attribute}_bias")
    for stem in projection.stems():
        drop_zero_bias(stored, stem)


def _join_dense(stored: Stored, projection: _Projection, part: str, parameter: str) -> None:
    """Offers that part of every expert's layers as one of the module's parameters."""
    rows = _interleaved_rows(projection)

    def join(pieces: list[Tensor]) -> Tensor:
        tall = torch.cat(pieces)
        stack = (tall if rows is None else tall[rows]).unflatten(0, projection.shape[:2])
        return stack.mT.contiguous() if part == "weight" and projection.module.is_transposed else stack

    tensors = _alike(stored, [f"{stem}.{part}" for stem in projection.stems()])
    stored[f"{projection.name}.{parameter}"] = _stacked(tensors, join)


def _blanks(stored: Stored, projection: _Projection, stem: str) -> dict[str, Tensor]:
    return {part: stored[f"{stem}.{part}"].blank() for part in projection.parts() if f"{stem}.{part}" in stored}


def _joined(stored: Stored, projection: _Projection, layout: Layout) -> Stored:
    stems = projection.stems()
    count, rows, k = projection.shape
    m = count * rows // len(stems)
    first = _blanks(stored, projection, stems[0])
    layout.check(stems[0], m, k, layout.parts_in(stems[0], first))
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
    for stem in stems:
        require_known_parts(stored, stem, _blanks(stored, projection, stem))
    if any(f"{projection.prefix}.{count}.{layer}.{part}" in stored for layer in projection.layers for part in joined):
        raise ValueError(f"{projection.prefix} has more experts than the {count} that config.json gives it")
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
