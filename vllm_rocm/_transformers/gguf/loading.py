"""Fills a model from a GGUF file, one tensor at a time."""

import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from vllm_rocm._runtime.dtypes import dtype_name
from vllm_rocm._runtime.text import one_line
from vllm_rocm._transformers.checkpoint import skipped
from vllm_rocm._transformers.gguf.description import ModelDescription, describe_file
from vllm_rocm._transformers.gguf.files import FLOAT_TYPES, GgufFile
from vllm_rocm._transformers.gguf.mtp_file import load_mtp_file
from vllm_rocm._transformers.gguf.neighbours import mxfp4_beside_others
from vllm_rocm._transformers.gguf.placement import Places, connect, device_of, places_of
from vllm_rocm._transformers.gguf.plan import LoadPlan, Transfer, plan_of, skeleton_of, with_mtp_layers
from vllm_rocm._transformers.gguf.reading import SlabReader
from vllm_rocm._transformers.gguf.sources import FileRows
from vllm_rocm._transformers.gguf.vocabulary.special_tokens import suppressed_tokens
from vllm_rocm._transformers.layers.experts import PROJECTIONS
from vllm_rocm._transformers.layers.slots import Slot
from vllm_rocm._transformers.layers.ties import layer_ties
from vllm_rocm._transformers.settings import IS_FROM_GGUF
from vllm_rocm._weights.block.gguf_blocks import gguf_type, held_bytes
from vllm_rocm._weights.block.pair import GateAndUp
from vllm_rocm._weights.block.shared_launch import NVFP4_SPEC, as_nvfp4
from vllm_rocm._weights.block.weight import BlockWeight
from vllm_rocm._weights.checks import largest_magnitude

_WIDENED = ("IQ1", "IQ2", "IQ3")


def load_gguf(file: GgufFile, dtype: torch.dtype, device_map: Any, *, dense: bool = False) -> Any:
    """The model, not yet accelerated. `device_map` may be one device. With `dense`, the gguf package unpacks it.

    A host table stays in the file either way.

    Raises:
        ValueError: if the file is damaged or unsupported.
    """
    description = describe_file(file)
    model, transfers, _ = plan = plan_of(description, dtype)
    if dense:
        plan = LoadPlan(model, [transfer._replace(can_be_packed=False) for transfer in transfers], [])
    measured = skeleton_of(description, dtype) if isinstance(device_map, str) else model
    places = places_of(device_map, measured, plan.transfers)
    model.generation_config.suppress_tokens = suppressed_tokens(file, description.text_settings["vocab_size"])
    _warn_of([*plan.transfers, *plan.mtp_transfers])
    first = device_of(plan.transfers[0].key, places)
    # This comes first, while the card has room to repack the layer.
    if description.architecture.may_have_mtp and not description.mtp_layers and not dense:
        load_mtp_file(file, description, partial(_load_mtp_layers, plan, first, dtype))
    loaded: dict[str, Any] = {}
    with _released_on_failure(loaded):
        _read_all(plan, places, first, dtype, loaded)
    for transfer in plan.transfers:
        _install(model, transfer, loaded.pop(transfer.key))
    _keep_mtp_layers(plan, loaded)
    _fill_the_rest(model, places)
    _tie(model)
    connect(model, places)
    vars(model)[IS_FROM_GGUF] = True
    model.name_or_path = model.config.name_or_path = file.name
    return model.eval().requires_grad_(False)


def outline_of(file: GgufFile) -> tuple[Any, list[str]]:
    """The model on the meta device, with the formats that it would have, and the notices that loading it would give."""
    model, transfers, _ = plan_of(describe_file(file), torch.bfloat16)
    joining = mxfp4_beside_others(tensor for transfer in transfers for tensor in transfer.source.tensors)
    for transfer in transfers:
        if parts := transfer.packed_parts():
            m, k = transfer.matrix_shape
            firsts = [part.tensors[0] for part in parts]
            specs = [NVFP4_SPEC if first.name in joining else gguf_type(first.type).spec for first in firsts]
            _install(model, transfer, _as_one(transfer, [spec.on_meta(m // len(parts), k) for spec in specs]))
    _tie(model)
    return model, list(notices_of(transfers))


def notices_of(transfers: list[Transfer]) -> Iterator[str]:
    packed = {tensor.name: tensor for each in transfers for part in each.packed_parts() for tensor in part.tensors}
    if widened := [tensor for tensor in packed.values() if tensor.type.startswith(_WIDENED)]:
        before = sum(tensor.nbytes for tensor in widened)
        after = sum(held_bytes(tensor.type, tensor.rows, tensor.row_width) for tensor in widened)
        types = ", ".join(sorted({tensor.type for tensor in widened}))
        yield (
            f"{len(widened)} tensors of {types} are widened without loss, to {after / before:.2f} times their size: "
            f"from {before / 1e6:,.1f} MB in the file to {after / 1e6:,.1f} MB in memory"
        )
    rows = {each.slot: each.source for each in transfers if each.can_be_packed and not each.packed_parts()}
    mixed = [name for name, one in rows.items() if isinstance(one, FileRows) and one.types - FLOAT_TYPES.keys()]
    if mixed:
        yield f"{len(mixed)} weights, such as {mixed[0]}, are made dense, because their parts differ in type"


def _warn_of(transfers: list[Transfer]) -> None:
    for message in notices_of(transfers):
        warnings.warn(f"vllm_rocm: {one_line(message)}", stacklevel=4)


def _load_mtp_layers(plan: LoadPlan, device: torch.device, dtype: torch.dtype, description: ModelDescription) -> None:
    """Those of a file of their own. A failure leaves the model as it was."""
    plan = with_mtp_layers(plan, description, dtype)._replace(transfers=[])
    loaded: dict[str, Any] = {}
    with _released_on_failure(loaded):
        _read_all(plan, {}, device, dtype, loaded)
    _warn_of(plan.mtp_transfers)
    _keep_mtp_layers(plan, loaded)
    setattr(plan.skeleton.config, description.architecture.mtp_count_setting, description.mtp_layers)


def _keep_mtp_layers(plan: LoadPlan, loaded: dict[str, Any]) -> None:
    values = {transfer: loaded.pop(transfer.key) for transfer in plan.mtp_transfers}
    kept = {each.key if isinstance(one, Tensor) else each.slot: one for each, one in values.items()}
    skipped.keep_loaded(plan.skeleton, kept)


@contextmanager
def _released_on_failure(loaded: dict[str, Any]) -> Iterator[None]:
    """An exception that is kept, as a notebook keeps the last, would hold on to the tensors of its frames."""
    try:
        yield
    except BaseException as error:
        loaded.clear()
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


def _read_all(plan: LoadPlan, places: Places, first: torch.device, dtype: torch.dtype, loaded: dict[str, Any]) -> None:
    """An MTP layer is repacked on the model's `first` device, and then waits on the host."""
    reader = SlabReader(is_pinned=first.type == "cuda")
    wide = plan.skeleton._get_dtype_plan(dtype)  # The model's class keeps these in float32.
    transfers = [*plan.transfers, *plan.mtp_transfers]
    sizes = [sum(tensor.nbytes for tensor in transfer.source.tensors) for transfer in transfers]
    joining = mxfp4_beside_others(tensor for transfer in transfers for tensor in transfer.source.tensors)
    with transformers.utils.logging.tqdm(total=sum(sizes), desc="Loading weights", unit="B", unit_scale=True) as bar:
        for index, (transfer, size) in enumerate(zip(transfers, sizes, strict=True)):
            its_dtype = next((wide[pattern] for pattern in wide if re.search(pattern, transfer.key)), dtype)
            if index < len(plan.transfers):
                loaded[transfer.key] = _read(reader, transfer, its_dtype, device_of(transfer.key, places), joining)
            else:
                loaded[transfer.key] = _read(reader, transfer, its_dtype, first, joining).to("cpu")
            bar.update(size)


def _read(reader: SlabReader, transfer: Transfer, dtype: torch.dtype, device: torch.device, joining: set[str]) -> Any:
    try:
        if parts := transfer.packed_parts():
            return _as_one(transfer, [_packed(reader, part, device, joining) for part in parts])
        values = reader.values(transfer.source, dtype, device).reshape(transfer.shape)
        if not largest_magnitude(values) < torch.inf:
            raise ValueError(f"it has values that are not finite in {dtype_name(dtype)}")
        return values
    except ValueError as error:
        raise ValueError(f"{' and '.join(tensor.name for tensor in transfer.source.tensors)}: {error}") from None


def _packed(reader: SlabReader, rows: FileRows, device: torch.device, joining: set[str]) -> BlockWeight:
    columns = rows.column_numbers()
    order = None if columns is None else columns.argsort().to(device)
    weight = BlockWeight.from_gguf(reader.blocks(rows, device), rows.tensors[0].type, column_order=order)
    return as_nvfp4(weight) if rows.tensors[0].name in joining else weight


def _as_one(transfer: Transfer, weights: list[Any]) -> Any:
    return weights[0] if len(weights) == 1 else GateAndUp(weights[0], weights[1], experts=transfer.shape[0])


def _install(model: Any, transfer: Transfer, value: Any) -> None:
    owner, _, attribute = transfer.key.rpartition(".")
    module = model.get_submodule(owner)
    if not isinstance(value, Tensor):
        Slot(module, attribute).install(value)
    elif attribute in module._buffers:
        module._buffers[attribute] = value
    else:
        is_transposed = attribute in PROJECTIONS and module.is_transposed
        module._parameters[attribute] = nn.Parameter(value.mT if is_transposed else value, requires_grad=False)


def _fill_the_rest(model: Any, places: Places) -> None:
    """No file holds the buffers that a config gives, such as RoPE's frequencies, or a parameter of no elements."""
    for name, module in model.named_modules():
        blanks = {key: each for key, each in module._buffers.items() if each is not None and each.is_meta}
        empty = {key: each for key, each in module._parameters.items() if each is not None and not each.numel()}
        if not blanks and not empty:
            continue
        # A map need not name a module that has no parameters.
        device = device_of(name, {"": next(iter(places.values()))} | places)
        for key, blank in empty.items():
            module._parameters[key] = nn.Parameter(torch.empty_like(blank, device=device))
        if blanks:
            _compute_buffers(module, model.config.get_text_config(), device)


def _compute_buffers(module: Any, config: Any, device: torch.device) -> None:
    if isinstance(module, nn.Embedding):
        module.embed_scale = torch.tensor(module.scalar_embed_scale, dtype=torch.float32, device=device)
        return
    with torch.device("cpu"):
        module._buffers.update(type(module)(config).to(device)._buffers)


def _tie(model: Any) -> None:
    for target, source in layer_ties(model).items():
        weight = model.get_submodule(source).weight
        if isinstance(weight, Tensor):
            model.get_submodule(target).weight = weight
        else:
            Slot.named(model, target).install(weight)
