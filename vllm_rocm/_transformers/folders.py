"""The files of a checkpoint folder."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from vllm_rocm._runtime.files import read_small_file

_MAX_JSON_BYTES = 1 << 28  # The index of a large mixture of experts has tens of megabytes.

# Older tools wrote their settings beside config.json, and left the method out.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_small_file(path, _MAX_JSON_BYTES))  # From bytes, it knows a byte order mark and UTF-16.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path.name} holds a {type(value).__name__}; expected a JSON object")
    return value


def read_config(folder: Path) -> tuple[dict[str, Any], object]:
    """The model's settings, and apart from them the quantization's, which are None for a dense model."""
    config = read_json(folder / "config.json")
    newer = config.pop("quantization_config", None)
    older = config.pop("compression_config", None)
    settings = older if newer is None else newer
    for name, method in _SIDE_FILES.items():
        if (folder / name).is_file() and isinstance(settings, dict | None):
            settings = {"quant_method": method, **read_json(folder / name), **(settings or {})}
    return config, settings


def is_quantized(folder: Path) -> bool:
    return (folder / "config.json").is_file() and read_config(folder)[1] is not None


class Shards:
    """A folder's tensors, each read when it is taken."""

    def __init__(self, folder: Path) -> None:
        self.left: dict[str, Path] = {}
        for path in _weight_files(folder):
            with _opened(path) as file:
                names = file.keys()
            if twice := self.left.keys() & names:
                raise ValueError(f"{min(twice)} is in both {self.left[min(twice)].name} and {path.name}")
            self.left |= dict.fromkeys(names, path)

    def take(self, name: str) -> Tensor:
        if name not in self.left:
            raise ValueError(f"the tensor {name} is missing")
        with _opened(self.left.pop(name)) as file:
            return file.get_tensor(name)


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if (index := folder / "model.safetensors.index.json").is_file():
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise ValueError(f"{index.name} has no weight_map from tensors to files")
        names = sorted(set(places.values()))
        for name in names:
            if Path(name).name != name or not (folder / name).is_file():
                raise ValueError(f"{index.name} lists {name}, which is not a file of the folder")
        return [folder / name for name in names]
    if found := sorted(folder.glob("*.safetensors")):
        return found
    raise ValueError("it has no .safetensors file")


def _opened(path: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path.name} is damaged or incomplete: {error}") from None
