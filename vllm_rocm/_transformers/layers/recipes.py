"""Chooses the format of each of a model's weights. docs/quantize.md gives the reasons and the figures."""

import fnmatch
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from vllm_rocm._transformers.layers.host_tables import host_tables, is_dense_table
from vllm_rocm._transformers.layers.slots import Slot, fitting_group, int4_groups
from vllm_rocm._transformers.layers.tables import per_layer_table_holders, table_holders
from vllm_rocm._weights.row_major import WHOLE_ROW
from vllm_rocm._weights.spec import WeightSpec

MIN_GROUP_SIZE = 32

_INT4 = WeightSpec("int4", MIN_GROUP_SIZE)
_INT8 = WeightSpec("int8", WHOLE_ROW)
_FP8 = WeightSpec("fp8", WHOLE_ROW)
_UNIFORM_GROUP_SIZE = 128
# llama.cpp's Q4_K_M takes about 4.9 bits a weight.
_BITS_A_WEIGHT = 5.1
# A small model loses the most to rounding, and this much memory matters to no card.
_SPARE_BITS = 8 * 20e6

_IN_A_MIXER = re.compile(r"attn|attention|mixer", re.IGNORECASE)
_IN_A_HYPER_CONNECTION = re.compile(r"hyper_connection")
_OUTPUT = re.compile(r"\.(o_proj|out_proj|down_proj|proj|dense|wo|w2|(linear_)?fc2|output_linear)$")
# A shared expert in the format of the routed ones runs in their launches.
_OF_ONE_EXPERT = re.compile(r"\.(experts|shared_experts?)\.")


class Options(NamedTuple):
    """What a user asks of the rounding. With 4 bits and no group size, the formats are mixed for the best quality."""

    bits: int = 4
    group_size: int | None = None
    keep: Collection[str] = ()  # Patterns for the layers that stay dense.


class Formats(NamedTuple):
    layers: dict[str, WeightSpec]  # By the names of their slots.
    table: list[str]  # The layers that share the table of tokens, if that is to be packed.
    per_layer_table: Sequence[str] = ()  # Likewise.
    host_tables: Mapping[str, WeightSpec] = MappingProxyType({})


def is_group_size(size: object) -> bool:
    return type(size) is int and size >= MIN_GROUP_SIZE and size.bit_count() == 1


def choose_formats(model: Any, options: Options) -> Formats:
    """It reads only shapes, so the model may be on the meta device.

    Raises:
        ValueError: if a pattern to keep names no layer.
    """
    slots = {name: Slot.named(model, name) for name in int4_groups(model)}
    tables = table_holders(model), per_layer_table_holders(model)
    is_kept = _matcher(options.keep, [*slots, *tables[0], *tables[1], *host_tables(model)])
    on_host = host_table_formats(model, options)
    slots = {name: slot for name, slot in slots.items() if not is_kept(name)}

    def can_be_packed(name: str) -> bool:
        """Beside layers of 8 bits, an fp8 table would make most of the error."""
        return options.bits == 4 and not is_kept(name) and fitting_group(Slot.named(model, name).shape[1]) > 0

    table, per_layer_table = (holders if all(map(can_be_packed, holders)) else [] for holders in tables)
    if options.bits == 4 and options.group_size is None:
        return Formats(_mixed_formats(model, slots, table), table, per_layer_table, on_host)
    wanted = options.group_size or _UNIFORM_GROUP_SIZE
    layers = {
        name: WeightSpec(f"int{options.bits}", fitting_group(slot.shape[1], wanted)) for name, slot in slots.items()
    }
    return Formats(layers, table if len(table) > 1 else [], per_layer_table, on_host)


def host_table_formats(model: Any, options: Options) -> dict[str, WeightSpec]:
    is_kept = _matcher(options.keep, [])
    dense = ((name, module) for name, module in host_tables(model).items() if is_dense_table(module))
    return {name: _host_table_format(module.embedding_dim, options) for name, module in dense if not is_kept(name)}


def _host_table_format(width: int, options: Options) -> WeightSpec:
    """fp8 is the only narrow form of such a table that vLLM reads on every card."""
    group = fitting_group(width, options.group_size) if options.bits == 4 and options.group_size else 0
    return WeightSpec("int4", group) if group else _FP8


def _matcher(patterns: Collection[str], names: Collection[str]) -> Callable[[str], bool]:
    def matches(name: str, pattern: str) -> bool:
        return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")

    for pattern in patterns:
        if names and not any(matches(name, pattern) for name in names):
            raise ValueError(f"the pattern {pattern!r} matches no layer that would be rounded, such as {min(names)}")
    return lambda name: any(matches(name, pattern) for pattern in patterns)


def _mixed_formats(model: Any, slots: dict[str, Slot], table: list[str]) -> dict[str, WeightSpec]:
    """Starts from 4 bits, and widens whole kinds of layers to 8 while the size allows.

    The layers of one launch, such as q, k and v, are of one kind. vLLM too needs them in one format.
    """
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    specs = {name: _INT8 if slot.module is head else _INT4 for name, slot in slots.items()}
    table_size = math.prod(Slot.named(model, table[0]).shape) if table else 0
    spent = 8 * table_size + sum(_bits_of(specs[name], slot) for name, slot in slots.items())
    weights = table_size + sum(math.prod(slot.shape) for slot in slots.values())
    budget = max(_BITS_A_WEIGHT * weights, spent + _SPARE_BITS)
    for kind in _kinds(slots):
        cost = sum(_bits_of(_INT8, slots[name]) - _bits_of(specs[name], slots[name]) for name in kind)
        if spent + cost <= budget:
            spent += cost
            specs |= dict.fromkeys(kind, _INT8)
    return specs


def _kinds(slots: dict[str, Slot]) -> list[list[str]]:
    """Those that may be widened, from the greatest gain for a byte to the least."""
    layers = [name for name, slot in slots.items() if not slot.holds_experts and not _OF_ONE_EXPERT.search(name)]
    hyper_connections = [name for name in layers if _IN_A_HYPER_CONNECTION.search(name)]
    layers = [name for name in layers if not _IN_A_HYPER_CONNECTION.search(name)]
    mixer_inputs = [name for name in layers if _IN_A_MIXER.search(name) and not _OUTPUT.search(name)]
    mlp_outputs = [name for name in layers if not _IN_A_MIXER.search(name) and _OUTPUT.search(name)]
    mixer_outputs = [name for name in layers if _IN_A_MIXER.search(name) and _OUTPUT.search(name)]
    return [hyper_connections, mixer_inputs, mlp_outputs, mixer_outputs]


def _bits_of(spec: WeightSpec, slot: Slot) -> float:
    """In a checkpoint, with a scale of 16 bits for each group, and in int4 a zero point."""
    m, k = slot.shape
    return m * (8 * k + 16) if spec == _INT8 else m * k * (4 + 20 / spec.group_size)
