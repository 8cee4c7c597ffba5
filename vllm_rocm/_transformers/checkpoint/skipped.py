"""Carries into what we save the tensors for which a model has no place, such as those of an MTP layer.

They stay in the files that the model came from until then, so they take no memory.
"""

import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from vllm_rocm._runtime.text import one_line
from vllm_rocm._transformers.checkpoint.matching import layers_in
from vllm_rocm._transformers.checkpoint.methods.schemes import Scheme
from vllm_rocm._transformers.checkpoint.stored import Stored, stored_tensors
from vllm_rocm._weights.quantized import QuantizedWeight


@dataclass
class Skipped:
    weights: dict[str, QuantizedWeight] = field(default_factory=dict)  # By their layers' names.
    tensors: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class _Source:
    names: list[str]
    scheme: Scheme | None
    versions: dict[Path, tuple[int, int]]  # Of each file of weights.


# Not an attribute of the model, whose pickle must not depend on this machine's files.
_SOURCES: weakref.WeakKeyDictionary[nn.Module, _Source] = weakref.WeakKeyDictionary()


def remember(model: nn.Module, names: Iterable[str], files: Iterable[Path], scheme: Scheme | None) -> None:
    if names := list(names):
        _SOURCES[model] = _Source(names, scheme, {path.absolute(): _version(path) for path in files})


def come_from(model: nn.Module, folder: Path) -> bool:
    source = _SOURCES.get(model)
    return source is not None and any(path.parent.resolve() == folder.resolve() for path in source.versions)


def read(model: nn.Module) -> Skipped:
    """Where they can't be had, a warning says so, and the model is saved as transformers would save it."""
    source = _SOURCES.get(model)
    if source is None:
        return Skipped()
    try:
        if any(_version(path) != version for path, version in source.versions.items()):
            raise ValueError("the files that it was loaded from have changed")
        with stored_tensors(source.versions) as stored:
            return _converted({name: stored[name] for name in source.names if name in stored}, source.scheme)
    except (OSError, ValueError) as error:
        message = (
            f"the {len(source.names)} tensors outside the model, such as {source.names[0]}, are not saved: {error}"
        )
        warnings.warn(f"vllm_rocm: {one_line(message)}", stacklevel=2)
        return Skipped()


def _converted(stored: Stored, scheme: Scheme | None) -> Skipped:
    """The quantized ones must be saved in the same method as the model's own layers."""
    skipped = Skipped()
    for stem, parts in layers_in(stored).items():
        if scheme is None or (layout := scheme.layout_of(parts)) is None:
            continue
        blanks = layout.parts_in(stem, parts)
        if blanks[layout.required[0]].dim() != 2:
            raise ValueError(f"{stem} is quantized, and is not a matrix")
        m, k = layout.shape_of(blanks)
        layout.check(stem, m, k, blanks)
        skipped.weights[stem] = layout.convert(m, k, **{part: stored.pop(f"{stem}.{part}").read() for part in blanks})
    for name, tensor in stored.items():
        if scheme is not None and tensor.holds_codes():
            raise ValueError(f"{name} is quantized in a form that can't be saved")
        skipped.tensors[name] = tensor.read()
    return skipped


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
