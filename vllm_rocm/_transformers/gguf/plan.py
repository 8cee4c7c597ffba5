"""Matches every tensor of a file with its place in the model, before any is read."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from vllm_rocm._transformers.checkpoint.quantizer import leave_out
from vllm_rocm._transformers.checkpoint.skeleton import config_of, require_small_buffers, skeletons
from vllm_rocm._transformers.gguf.description import ModelDescription
from vllm_rocm._transformers.gguf.files import FLOAT_TYPES
from vllm_rocm._transformers.gguf.header import FP8_TYPE
from vllm_rocm._transformers.gguf.reading import small_vector
from vllm_rocm._transformers.gguf.rope import FACTOR_TENSORS
from vllm_rocm._transformers.gguf.sources import FileBlock, FileRows, Source, less_one
from vllm_rocm._transformers.gguf.usual import ModelSettings, MtpTensor, Wanted
from vllm_rocm._transformers.layers.experts import PROJECTIONS, rows_of
from vllm_rocm._transformers.layers.host_tables import HostEmbedding, host_tables, install_host_table
from vllm_rocm._transformers.layers.slots import stays_dense
from vllm_rocm._weights.fp8 import CODE_DTYPE
from vllm_rocm._weights.host.mapped_files import MappedFiles
from vllm_rocm._weights.host.table import HostTable

_LAYERS = "model.layers."
_TEXT_MODEL = "language_model."  # The step to it, in a model that may have towers.
# What an MTP layer has beyond an ordinary layer's: the file's name, and those in Qwen's checkpoints and in the others.
_MTP_EXTRAS = {
    "eh_proj": ("fc", "eh_proj"),
    "enorm": ("pre_fc_norm_embedding", "enorm"),
    "hnorm": ("pre_fc_norm_hidden", "hnorm"),
    "shared_head_norm": ("norm", "shared_head.norm"),
    "embed_tokens": ("embed_tokens", "embed_tokens"),
    "shared_head_head": ("lm_head", "shared_head.head"),
}
_REQUIRED_MTP_EXTRAS = ("eh_proj", "enorm", "hnorm")


class Transfer(NamedTuple):
    """One of the model's tensors."""

    key: str  # As in a `state_dict`.
    shape: tuple[int, ...]  # Experts have their outputs as rows.
    source: Source
    can_be_packed: bool
    can_be_two_weights: bool = False  # As the gate and up of experts can, unless they have gpt-oss's biases.

    @property
    def slot(self) -> str:
        return self.key.removesuffix(".weight")

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.shape[-1]

    def packed_parts(self) -> tuple[FileRows, ...]:
        """The weight's rows, or those of the experts' gate and up if they differ in type. A dense tensor has none."""
        source = self.source
        if not self.can_be_packed or not isinstance(source, FileRows) or source.types & FLOAT_TYPES.keys():
            return ()
        if len(source.types) == 1:
            return (source,)
        return tuple(FileRows((tensor,)) for tensor in source.tensors) if self.can_be_two_weights else ()


class LoadPlan(NamedTuple):
    skeleton: Any
    transfers: list[Transfer]
    mtp_transfers: list[Transfer]


def plan_of(description: ModelDescription, dtype: torch.dtype) -> LoadPlan:
    model = skeleton_of(description, dtype)
    transfers = list(_transfers(model, description))
    plan = LoadPlan(model, transfers, list(_mtp_transfers(description, dtype)))
    _require_places(plan, description)
    return plan


def with_mtp_layers(plan: LoadPlan, description: ModelDescription, dtype: torch.dtype) -> LoadPlan:
    """For a description that has gained them since the plan was made."""
    plan = plan._replace(mtp_transfers=list(_mtp_transfers(description, dtype)))
    _require_places(plan, description)
    return plan


def _require_places(plan: LoadPlan, description: ModelDescription) -> None:
    placed = {tensor.name for each in (*plan.transfers, *plan.mtp_transfers) for tensor in each.source.tensors}
    placed.update(FACTOR_TENSORS)
    if host_tables(plan.skeleton):
        placed.update(f"{description.architecture.host_table}.{part}" for part in ("weight", "scale"))
    is_spare = partial(description.architecture.is_spare, description.text_settings)
    if others := [name for name in description.tensors if name not in placed and not is_spare(name)]:
        kind = description.text_settings["model_type"]
        raise ValueError(f"a {kind} model has no place for {len(others)} of its tensors, such as {others[0]}")


def skeleton_of(description: ModelDescription, dtype: torch.dtype) -> Any:
    """On the meta device, apart from a host table, which is mapped from the file."""
    try:
        model = next(skeletons(config_of(description.settings), dtype))
        leave_out(model, description.architecture.towers)
        require_small_buffers(model)
    except ValueError as error:
        raise ValueError(str(error).replace("config.json", "its header")) from None
    model.config.architectures = [type(model).__name__]
    for embedding in host_tables(model).values():
        _map_table(embedding, FileBlock(description.tensors, f"{description.architecture.host_table}."))
    return model


def _map_table(embedding: Any, block: FileBlock) -> None:
    (table,) = block.rows("weight", *embedding.weight.shape).tensors
    files = MappedFiles()
    rows = files.tensor(table.path, table.start, (table.rows, table.row_bytes), torch.uint8)
    dtype = CODE_DTYPE if table.type == FP8_TYPE else FLOAT_TYPES.get(table.type)
    tensors = {"weight": rows if dtype is None else rows.view(dtype)}
    if "scale" in block or table.type == FP8_TYPE:
        scale = small_vector(block, "scale", 1) if "scale" in block else [1.0]
        tensors["weight_scale"] = torch.tensor(scale, dtype=torch.float32, device="cpu")
    install_host_table(embedding, HostTable(tensors, table.row_width, None if dtype else table.type, files))


def _transfers(model: Any, description: ModelDescription, start: str = "") -> Iterator[Transfer]:
    """Of the tensors whose keys have this start."""
    architecture = description.architecture
    config = model.config.get_text_config()
    for key, blank in model.state_dict().items():
        if key in model.all_tied_weights_keys or not key.startswith(start) or not blank.numel():
            continue
        owner, _, attribute = key.rpartition(".")
        module = model.get_submodule(owner)
        if isinstance(module, HostEmbedding):
            continue
        path = owner.replace(_TEXT_MODEL, "")
        index, _, inner = path.removeprefix(_LAYERS).partition(".") if path.startswith(_LAYERS) else ("", "", path)
        block = FileBlock(description.tensors, f"blk.{index}." if index else "")
        shape = tuple((rows_of(module, attribute) if attribute in PROJECTIONS else blank).shape)
        its_config = config.per_layer_config[int(index)] if index and config.is_heterogeneous else config
        source = architecture.source(Wanted(inner, attribute, shape, block, its_config, architecture.stems))
        is_matrix = attribute == "weight" and isinstance(module, nn.Linear | nn.Embedding)
        can_be_packed = attribute in PROJECTIONS or (is_matrix and not stays_dense(model, owner))
        yield Transfer(key, shape, source, can_be_packed, attribute == "gate_up_proj" and not module.has_bias)


def _mtp_transfers(description: ModelDescription, dtype: torch.dtype) -> Iterator[Transfer]:
    """transformers' model has no MTP layer, so a longer one shows what such a layer holds."""
    if not description.mtp_layers:
        return
    settings = dict(description.text_settings)
    first = settings["num_hidden_layers"]
    settings["num_hidden_layers"] += description.mtp_layers
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"] + ["full_attention"] * description.mtp_layers
    model = skeleton_of(description._replace(text_settings=settings), dtype)
    is_apart = description.architecture.names_mtp_apart
    for index in range(description.mtp_layers):
        start = f"{_LAYERS}{first + index}."
        for transfer in _transfers(model, description, start):
            yield transfer._replace(
                key=transfer.key.replace(start, f"mtp.layers.{index}.") if is_apart else transfer.key
            )
        if not (is_apart and index):  # Qwen's MTP layers share theirs.
            yield from _mtp_extras(description, first + index, "mtp." if is_apart else start)


def _mtp_extras(description: ModelDescription, layer: int, start: str) -> Iterator[Transfer]:
    block = FileBlock(description.tensors, f"blk.{layer}.nextn.")
    architecture = description.architecture
    extras = architecture.mtp_extras or partial(_usual_mtp_extras, architecture.names_mtp_apart)
    for name, shape, source in extras(block, description.text_settings):
        yield Transfer(f"{start}{name}.weight", shape, source, len(shape) > 1)


def _usual_mtp_extras(is_apart: bool, block: FileBlock, settings: ModelSettings) -> Iterator[MtpTensor]:
    hidden = settings["hidden_size"]
    for stem, names in _MTP_EXTRAS.items():
        if stem not in _REQUIRED_MTP_EXTRAS and f"{stem}.weight" not in block:
            continue
        is_norm = stem.endswith("norm")
        matrix = (hidden, 2 * hidden) if stem == "eh_proj" else (settings["vocab_size"], hidden)
        shape = (hidden,) if is_norm else matrix
        rows = block.rows(f"{stem}.weight", *shape)
        yield names[not is_apart], shape, less_one(rows) if is_norm and is_apart else rows
