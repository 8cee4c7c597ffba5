"""Gives the library's ops their fake implementations, and publishes them in `_rocm_C` beside whatever vLLM defines."""

import importlib.util
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_rocm._runtime import library

# Every op of the library is here, whoever owns its name in `_rocm_C`.
PRIVATE = torch.ops._vllm_rocm

# The public names that vLLM's library had defined before ours were published.
DEFINED_ELSEWHERE: list[str] = []


def _no_result(*_: Any) -> None:
    return None


@dataclass(frozen=True)
class RawOp:
    name: str
    fake: Callable[..., Any] = _no_result
    is_public: bool = True
    vllm_registers_fake: bool = False  # On import, for any op of this name.

    def register(self) -> None:
        torch.library.register_fake(f"_vllm_rocm::{self.name}", self.fake)
        if not self.is_public:
            return
        if hasattr(torch.ops._rocm_C, self.name):
            DEFINED_ELSEWHERE.append(self.name)
            return
        library.publish(self.name, define=True)
        if self.vllm_registers_fake:
            # Older torch refuses a second fake. A catch-all kernel does the same job, and does not count as one.
            torch.library.impl(f"_rocm_C::{self.name}", "CompositeExplicitAutograd", self._meta_only)
        else:
            torch.library.register_fake(f"_rocm_C::{self.name}", self.fake)

    def _meta_only(self, first: Tensor, *rest: Any) -> Any:
        if not first.is_meta:
            raise RuntimeError(f"{self.name}: there are no kernels for {first.device.type} tensors")
        return self.fake(first, *rest)


def _load_vllms_library() -> None:
    """Defining a name twice aborts the process, so vLLM's definitions must come first. This does not import vLLM."""
    try:
        spec = importlib.util.find_spec("vllm")
    except ValueError:
        return
    for folder in (spec.submodule_search_locations or ()) if spec else ():
        for path in Path(folder).glob("_rocm_C*.so"):
            try:
                torch.ops.load_library(str(path))
            except OSError as error:
                warnings.warn(f"vllm_rocm: vLLM's own {path.name} does not load: {error.__cause__}", stacklevel=2)


_load_vllms_library()
