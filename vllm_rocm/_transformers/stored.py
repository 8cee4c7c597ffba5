"""A checkpoint's tensors, each read only when it is needed."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import EllipsisType

import safetensors
import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from vllm_rocm._runtime.dtypes import dtype_name
from vllm_rocm._transformers.folders import Folder

_MAX_INDEX_BYTES = 1 << 28  # The index of a large mixture of experts has tens of megabytes.
_MAX_FILES = 512  # All are open at once.
_DTYPES = str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}


@dataclass
class StoredTensor:
    """transformers takes this as it does a slice of a safetensors file, and reads it with `[...]`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    finite_as: torch.dtype | None = None  # The dtype in which every value must be finite.

    def blank(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def __getitem__(self, _: EllipsisType) -> Tensor:
        tensor = self.read().detach()  # A view would keep its base alive.
        if self.finite_as and tensor.numel() and not torch.stack(tensor.aminmax()).to(self.finite_as).isfinite().all():
            raise ValueError(f"{self.name} holds NaN or infinity as {dtype_name(self.finite_as)}")
        return tensor


@contextmanager
def stored_tensors(folder: Folder) -> Iterator[dict[str, StoredTensor]]:
    tensors: dict[str, StoredTensor] = {}
    homes: dict[str, Path] = {}
    with ExitStack() as files:
        for path in _weight_files(folder):
            if not path.is_file():
                raise ValueError(f"{path.name} is not a regular file")
            for tensor in _pickled(path) if path.suffix == ".bin" else _safetensors(path, files):
                if tensor.name in homes:
                    raise ValueError(f"{tensor.name} is in both {homes[tensor.name].name} and {path.name}")
                homes[tensor.name] = path
                tensors[tensor.name] = tensor
        yield tensors


def _weight_files(folder: Folder) -> list[Path]:
    found = _files_named(folder, "model.safetensors") or folder.glob("*.safetensors")
    found = found or _files_named(folder, "pytorch_model.bin")
    if not found:
        gguf = "; GGUF files are unsupported" if folder.glob("*.gguf") else ""
        raise ValueError(f"it has no .safetensors file{gguf}")
    _require_few(len(found))
    return found


def _files_named(folder: Folder, single: str) -> list[Path]:
    if path := folder.find(single):
        return [path]
    index = f"{single}.index.json"
    if (content := folder.read_json(index, _MAX_INDEX_BYTES)) is None:
        return []
    places = content.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f"{index} has no weight_map from tensors to files")
    names = sorted(set(places.values()))
    _require_few(len(names))
    paths = []
    for name in names:
        if Path(name).name != name or (path := folder.find(name)) is None:
            raise ValueError(f"{index} lists {name}, which is not a file of the folder")
        paths.append(path)
    return paths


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
        yield StoredTensor(name, tuple(header.get_shape()), dtype, partial(file.get_tensor, name))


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
