"""Embeddings whose table stays on the host, such as Flash-Next's of n-grams. A token reads only a few of its rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._pickles import pickled_as
from vllm_rocm._transformers.layers.classes import change_class
from vllm_rocm._transformers.layers.embeddings import why_embedding_stays
from vllm_rocm._weights.host.rounding import rounded_shards
from vllm_rocm._weights.host.table import HostTable
from vllm_rocm._weights.spec import WeightSpec


@pickled_as("HostEmbedding")
class HostEmbedding(nn.Embedding):
    """No move or cast of the model touches its `weight`, which is a HostTable or a parameter on the CPU."""

    weight: Any
    rows_dtype: torch.dtype  # It follows the model's casts.

    def forward(self, input: Tensor) -> Tensor:
        return self.rows(input.to("cpu", torch.int64) if input.dtype == torch.int32 else input.cpu()).to(input.device)

    def rows(self, ids: Tensor, out: Tensor | None = None) -> Tensor:
        """For int64 ids on the CPU. `out` is contiguous, and may be pinned."""
        table = self.weight
        if isinstance(table, Tensor):
            if out is not None and out.dtype == table.dtype:
                torch.index_select(table.detach(), 0, ids.reshape(-1), out=out.view(-1, self.embedding_dim))
                return out
            rows = torch.embedding(table, ids)
            return rows.to(self.rows_dtype) if out is None else out.copy_(rows.view_as(out))
        if torch.compiler.is_compiling():
            return _outside_the_graph(self.rows, ids, out)
        if out is None:
            out = ids.new_empty((*ids.shape, self.embedding_dim), dtype=self.rows_dtype)
        return table.gather(ids.contiguous(), out)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HostEmbedding":
        self.rows_dtype = fn(torch.empty(0, dtype=self.rows_dtype, device="cpu")).dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self.weight, HostTable):
            destination.update({prefix + name: tensor for name, tensor in self.weight.tensors().items()})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str],
        unexpected: list[str], errors: list[str],
    ) -> None:  # fmt: skip
        """A HostTable takes the state's tensors without a copy."""
        tensors = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
        if isinstance(self.weight, Tensor) and tensors.keys() <= {"weight"}:
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
            _keep_on_the_host(self)
        elif not tensors:
            missing += [prefix + name for name in self.weight.tensors()]
        else:
            is_blocks = all(tensor.dtype == torch.uint8 for tensor in tensors.values())
            block_type = getattr(self.weight, "block_type", None) if is_blocks else None
            try:
                install_host_table(self, HostTable(tensors, self.embedding_dim, block_type))
            except ValueError as error:
                errors.append(f"table {prefix[:-1]}: {error}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _keep_on_the_host(self)


def _outside_the_graph(rows: Callable[..., Tensor], ids: Tensor, out: Tensor | None) -> Tensor:
    if torch.compiler.is_exporting():
        raise ValueError("a model whose table is mapped or rounded on the host can't be exported")
    return torch.compiler.disable(rows)(ids, out)


def _keep_on_the_host(module: nn.Embedding) -> None:
    if isinstance(module.weight, Tensor) and not module.weight.is_meta:
        module.weight.data = module.weight.data.cpu()


def host_tables(model: nn.Module) -> dict[str, Any]:
    """The embeddings that stay on the host, by name. They are those that transformers may leave out of a device map."""
    modules = dict(model.named_modules())
    keys = {key for module in modules.values() for key in getattr(type(module), "_no_placement_params", None) or ()}
    ends = tuple(f".{key}" for key in keys)
    return {
        name: module
        for name, module in modules.items()
        if isinstance(module, HostEmbedding)
        or (f".{name}.weight".endswith(ends) and type(module) is nn.Embedding and not why_embedding_stays(module))
    }


def host_parameters(model: nn.Module) -> set[int]:
    """The ids of those of `model.parameters()` that stay on the host."""
    return {id(parameter) for module in host_tables(model).values() for parameter in module.parameters()}


def swap_host_tables(model: nn.Module) -> None:
    """A table that is offloaded is left to the hooks that fetch it."""
    for module in host_tables(model).values():
        if not isinstance(module, HostEmbedding) and not module.weight.is_meta:
            _take_over(module)
            _keep_on_the_host(module)


def _take_over(module: Any) -> None:
    if not isinstance(module, HostEmbedding):
        module.rows_dtype = module.weight.dtype
        change_class(module, HostEmbedding)


def install_host_table(module: Any, table: HostTable) -> None:
    """Raises ValueError if it has another shape than the embedding's."""
    if table.shape != module.weight.shape:
        raise ValueError(f"it is {list(table.shape)}; expected {list(module.weight.shape)}")
    _take_over(module)
    module._parameters.pop("weight", None)
    module.weight = table


def is_dense_table(module: Any) -> bool:
    return isinstance(module.weight, Tensor) or module.weight.format == "dense"


def dense_shards(model: Any, module: Any) -> list[Tensor]:
    """As a checkpoint has them. vLLM takes their size from the config."""
    table = module.weight
    tensors = {"weight": table.detach().cpu()} if isinstance(table, Tensor) else table.tensors()
    if "weight" not in tensors:
        return [tensors[name] for name in sorted(tensors, key=lambda name: (len(name), name))]
    config = model.config.get_text_config() if hasattr(model, "config") else None
    return list(tensors["weight"].chunk(getattr(config, "split_ngram_parts", 1)))


def round_host_table(model: Any, module: Any, spec: WeightSpec) -> HostTable:
    shards = rounded_shards(dense_shards(model, module), spec)
    return HostTable({name: tensor for shard in shards for name, tensor in shard.items()}, module.embedding_dim)
