"""What vLLM's own layers of Flash-Next need to run on CPU tensors."""

import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.models.qwen4_exp.amd.ops import qsa
from vllm.models.qwen4_exp.common import ngram_embedding


def top_k_per_row_decode(scores: Tensor, drafts: int, counts: Tensor, out: Tensor, *_: Any) -> None:
    out.fill_(-1)
    for row, count in enumerate(counts.tolist()):
        best = scores[row, : max(count, 0)].argsort(descending=True, stable=True)[: out.shape[1]]
        out[row, : len(best)] = best


def _run_on_bytes(run: Any, table: Tensor, ids: Tensor, out: Tensor, *args: Any, **kwargs: Any) -> None:
    """The kernel declares pointers to bytes, which the interpreter ignores. It would write past the output."""
    run(table.view(torch.uint8), ids, out.view(torch.uint8), *args, **kwargs)


def install() -> None:
    _custom_ops.top_k_per_row_decode = top_k_per_row_decode
    # These refuse CPU tensors, though Triton's interpreter takes them.
    for name in qsa.__all__:
        setattr(qsa, name, mock.patch.object(Tensor, "is_cuda", True)(getattr(qsa, name)))
    # The table is where vLLM keeps it by default, in the host's memory, which here needs no pinning.
    ngram_embedding.is_uva_available = lambda: True
    ngram_embedding._registered_host_table = lambda rows, width, dtype: torch.empty(rows, width, dtype=dtype)
    lookup = ngram_embedding._lookup_ple_embedding_from_pinned_kernel
    lookup.run = functools.partial(_run_on_bytes, lookup.run)
