"""A checkpoint's tensors, each read only when it is needed."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any

import safetensors
import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from vllm_rocm._runtime.dtypes import dtype_name
from vllm_rocm._transformers.checkpoint.configs import WEIGHTS_FILE_KEY
from vllm_rocm._transformers.checkpoint.folders import Folder

_MAX_INDEX_BYTES = 1 << 28  # The index of a large mixture of experts has tens of megabytes.
_MAX_FILES = 512  # All are open at once.
_DTYPES = str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}


# As the file of weights, a name that does not exist stops transformers, and vLLM ignores it.
STOPS_TRANSFORMERS = "transformers-would-misread-this.Open-it-with-vllm_rocm.load_quantized.safetensors"
# vLLM stops at a tensor of this name, which belongs to no model.
STOPS_VLLM = "vllm_would_misread_these_experts"


@dataclass
class StoredTensor:
    """transformers takes this as it does a slice of a safetensors file, and reads it with `[...]`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    finite_as: torch.dtype | None = None  # The dtype in which every value must be finite.
    read_one: Callable[[int], Tensor] | None = None  # Reads one index of the first axis, and not the others.
    path: Path | None = None  # The safetensors file that holds it as it is.

    def at(self, index: int) -> "StoredTensor":
        read_one = self.read_one or (lambda at: self.read()[at].clone())
        return StoredTensor(f"{self.name}[{index}]", self.shape[1:], self.dtype, partial(read_one, index))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "StoredTensor":
        blank = function(self.blank())
        return StoredTensor(self.name, tuple(blank.shape), blank.dtype, lambda: function(self.read()))

    def holds_codes(self) -> bool:
        """Whether it looks like a quantized matrix."""
        is_narrow = self.dtype.itemsize == 1 and self.dtype != torch.bool
        return len(self.shape) > 1 and (is_narrow or self.dtype == torch.int32)

    def blank(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def __getitem__(self, _: EllipsisType) -> Tensor:
        tensor = self.read().detach()  # A view would keep its base alive.
        if self.finite_as and tensor.numel() and not torch.stack(tensor.aminmax()).to(self.finite_as).isfinite().all():
            raise ValueError(f"{self.name} holds NaN or infinity as {dtype_name(self.finite_as)}")
        return tensor


Stored = dict[str, StoredTensor]


@contextmanager
def stored_tensors(paths: Iterable[Path]) -> Iterator[Stored]:
    """A tensor that is in two files comes from the later one, as in transformers."""
    tensors: Stored = {}
    with ExitStack() as files:
        for path in paths:
            if not path.is_file():
                raise ValueError(f"{path.name} is not a regular file")
            found = _pickled(path) if path.suffix == ".bin" else _safetensors(path, files)
            tensors |= {tensor.name: tensor for tensor in found}
        tensors.pop(STOPS_VLLM, None)
        yield tensors


def weight_files(folder: Folder, settings: dict[str, Any]) -> list[Path]:
    """Those that transformers would choose, given the model's `settings`."""
    named = settings.get(WEIGHTS_FILE_KEY)
    if named not in (None, STOPS_TRANSFORMERS):
        return files_of_index(folder, named) if str(named).endswith(".index.json") else [_listed(folder, named)]
    found = _files_named(folder, "model.safetensors")
    # Older GPTQ tools gave the file a name of their own.
    found = found or [path for path in folder.glob("*.safetensors") if not path.name.startswith("adapter_")]
    found = found or _files_named(folder, "pytorch_model.bin")
    if not found:
        raise ValueError(f"it has no .safetensors file{folder.hint_of_gguf()}")
    _require_few(len(found))
    return found


def _files_named(folder: Folder, single: str) -> list[Path]:
    if path := folder.find(single):
        return [path]
    index = f"{single}.index.json"
    return files_of_index(folder, index) if folder.find(index) else []


def files_of_index(folder: Folder, index: str) -> list[Path]:
    _listed(folder, index)
    places = (folder.read_json(index, _MAX_INDEX_BYTES) or {}).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f"{index} has no weight_map from tensors to files")
    names = sorted(set(places.values()))
    _require_few(len(names))
    return [_listed(folder, name, index) for name in names]


def _listed(folder: Folder, name: object, lister: str = "config.json") -> Path:
    path = folder.find(name) if isinstance(name, str) and Path(name).name == name else None
    if path is None:
        raise ValueError(f"{lister} lists {name}, which is not a file of the folder")
    return path


def _require_few(files: int) -> None:
    if files > _MAX_FILES:
        raise ValueError(f"it has {files} weight files, which is over the limit of {_MAX_FILES}")


def _safetensors(path: Path, files: ExitStack) -> Iterator[StoredTensor]:
    try:
        # A mapped file would stay in memory as it is read, and the model would change if the file did.
        file = files.enter_context(safetensors.safe_open(path, "pt", backend="pread"))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path.name} is damaged or incomplete: {error}") from None
    names = file.keys()
    for name in names:
        header = file.get_slice(name)
        if header.get_dtype() not in _DTYPES:
            raise ValueError(f"{name} has the dtype {header.get_dtype()}, which is unsupported")
        dtype = _DTYPES[header.get_dtype()]
        read = partial(file.get_tensor, name)
        yield StoredTensor(name, tuple(header.get_shape()), dtype, read, read_one=header.__getitem__, path=path)


def _pickled(path: Path) -> Iterator[StoredTensor]:
    from transformers.modeling_utils import load_state_dict

    try:
        state = load_state_dict(str(path))
    except (pickle.UnpicklingError, EOFError, OSError, RuntimeError) as error:
        raise ValueError(f"{path.name} is damaged or incomplete: {error}") from None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError(f"{path.name} holds something other than named tensors")
    for name, tensor in state.items():
        yield StoredTensor(str(name), tuple(tensor.shape), tensor.dtype, tensor.clone)
