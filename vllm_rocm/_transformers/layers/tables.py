"""The table of a model's tokens, and the one narrow form of it that every reader of checkpoints takes.

vLLM can't tie a head to a table that has scales, and many of its models can't load such a table at all. Any reader
casts a plain tensor to its own dtype, so our table is fp8 with no scale.
"""

from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._transformers.layers.embeddings import why_embedding_stays
from vllm_rocm._transformers.layers.linears import replaceable_linears
from vllm_rocm._weights.checks import require_finite_matrix
from vllm_rocm._weights.fp8 import CODE_DTYPE, FP8, Fp8Weight
from vllm_rocm._weights.nibbles import slabs
from vllm_rocm._weights.row_major import RowMajorWeight

# fp8 errs by 2.7% within its normal range, and by more on values below 2^-6. A head suffers more than a look-up.
_MAX_ERROR_OF_A_HEAD = 0.045
_MAX_ERROR = 0.08


def table_holders(model: Any) -> list[str]:
    """The names of the input embedding and of the layers that are tied to it. It is empty if one must stay dense."""
    try:
        table = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):  # Any module may come here, and not every model reads tokens.
        return []
    return _holders(model, table)


def per_layer_embedding(model: nn.Module) -> nn.Module | None:
    """The one from which each layer gets an input. Its table is half of a small Gemma 4."""
    tables = (module for name, module in model.named_modules() if name.rpartition(".")[2] == "embed_tokens_per_layer")
    return next(tables, None)


def per_layer_table_holders(model: Any) -> list[str]:
    return _holders(model, per_layer_embedding(model))


def _holders(model: Any, table: nn.Module | None) -> list[str]:
    if not isinstance(table, nn.Embedding) or type(table.weight) is not nn.Parameter:
        return []
    linears = replaceable_linears(model)
    holders = []
    for name, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            if parameter is table.weight:
                looks_up = isinstance(module, nn.Embedding) and not why_embedding_stays(module)
                if attribute != "weight" or not (looks_up or name in linears):
                    return []
                holders.append(name)
    return holders


def round_table(matrix: Tensor, *, has_a_head: bool) -> Fp8Weight | None:
    """None if the values are too small or too large for fp8 without a scale."""
    matrix, largest = require_finite_matrix(matrix)
    if largest > torch.finfo(CODE_DTYPE).max:
        return None
    codes = matrix.to(CODE_DTYPE)
    squared_error = squared_size = 0.0
    for slab in slabs(*matrix.shape):
        values = matrix[slab].float()
        squared_error += float((codes[slab].float() - values).square().sum())
        squared_size += float(values.square().sum())
    limit = _MAX_ERROR_OF_A_HEAD if has_a_head else _MAX_ERROR
    return unscaled_fp8(codes) if squared_error <= limit**2 * squared_size else None


def unscaled_fp8(weight: Tensor) -> Fp8Weight:
    return Fp8Weight(weight, torch.ones(1, 1, device=weight.device))


def is_unscaled_fp8(weight: Fp8Weight | RowMajorWeight) -> bool:
    is_fp8 = isinstance(weight, Fp8Weight) or weight.format == FP8.id
    return is_fp8 and bool((weight.scales == 1).all())
