"""Reads a checkpoint's settings: the model's, and apart from them the quantization's."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from vllm_rocm._transformers.checkpoint.folders import Folder
from vllm_rocm._transformers.checkpoint.methods.settings import Settings, word

# transformers makes a Python object for each of these, before any tensor can show that the number is wrong.
MAX_COUNT = 4096
_COUNT_KEY = re.compile(
    r"(^|_)(layers|n_layer|depths?|(n|num)_\w{0,40}(layer|blocks|experts|heads?|codebooks|labels))$"
)

# config.json may name the file of weights.
WEIGHTS_FILE_KEY = "transformers_weights"

# Older tools wrote their settings beside config.json, and left the method out.
_METHOD_OF_FILE = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_MODELOPT_FILE = "hf_quant_config.json"
_COPY_FILE = "quantization_config.json"  # It repeats what config.json holds, or should hold.
SIDE_FILES = (*_METHOD_OF_FILE, _MODELOPT_FILE, _COPY_FILE)

# The tensors can't show which of two files is right about these. Each entry lists the names of one setting.
_DECISIVE = (("quant_method", "method"), ("bits", "w_bit"), ("checkpoint_format", "format", "version"), ("pack_dtype",))


class Config(NamedTuple):
    model: dict[str, Any]
    quantization: object  # None for a dense model.


def read_config(folder: Folder) -> Config:
    settings = folder.read_json("config.json")
    if settings is None:
        raise ValueError(f"it has no config.json{folder.hint_of_gguf()}")
    if versions := Settings("config.json", settings, may_be_empty=True).names("configuration_files"):
        from transformers.configuration_utils import get_configuration_file

        settings = folder.read_json(Path(get_configuration_file(versions)).name) or settings
        settings.pop("configuration_files", None)
    model, quantization = split_config(settings)
    if quantization is None:
        quantization = folder.read_json(_COPY_FILE)
    source = "config.json"
    for file, method in _METHOD_OF_FILE.items():
        if isinstance(quantization, dict | None) and (side := folder.read_json(file)) is not None:
            quantization = {"quant_method": method} | _merged(source, quantization or {}, file, side)
            source = f"{source} or {file}"
    return Config(model, _with_modelopts_file(folder, quantization))


def _with_modelopts_file(folder: Folder, quantization: object) -> object:
    """Older releases of ModelOpt name no method, and may leave config.json as it was."""
    entries = {} if quantization is None else quantization
    if not isinstance(entries, dict) or word(entries.get("quant_method") or "modelopt") != "modelopt":
        return quantization
    entries = (folder.read_json(_MODELOPT_FILE) or {}) | entries
    return entries | {"quant_method": "modelopt"} if entries.keys() & {"quantization", "quant_algo"} else quantization


def split_config(settings: dict[str, Any]) -> Config:
    """Takes the quantization's settings out of `settings`."""
    text = settings.get("text_config")
    holders = (settings, text) if isinstance(text, dict) else (settings,)
    found = [holder.pop(key, None) for holder in holders for key in ("quantization_config", "compression_config")]
    if isinstance(text, dict):
        text.pop(WEIGHTS_FILE_KEY, None)  # Ours repeats it there, and only the outer one names the model's files.
    _require_small_counts(settings)
    return Config(settings, next((value for value in found if value is not None), None))


def _merged(first_file: str, first: dict[str, Any], second_file: str, second: dict[str, Any]) -> dict[str, Any]:
    for names in _DECISIVE:
        ours, theirs = ({str(s[name]) for name in names if s.get(name) is not None} for s in (first, second))
        if ours and theirs and set(map(word, ours)) != set(map(word, theirs)):
            raise ValueError(
                f"{first_file} says that the {names[0]} is {' and '.join(sorted(ours))}, and {second_file} says "
                f"{' and '.join(sorted(theirs))}; correct the one that is wrong"
            )
    # A setting that one file switches on stays on.
    merged = first | second | {key: value for key, value in first.items() if value}
    if isinstance(first.get("meta"), dict) and isinstance(second.get("meta"), dict):
        # Either file may name the writer that decides what the zero points mean.
        writers = [
            name
            for one in (first, second)
            for name in Settings("meta", one["meta"], "meta.", may_be_empty=True).names("quantizer")
        ]
        merged["meta"] = second["meta"] | first["meta"] | {"quantizer": writers}
    return merged


def _require_small_counts(settings: dict[str, Any]) -> None:
    pending: list[tuple[str, object]] = list(settings.items())
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((key, item) for item in value)
        elif isinstance(value, int | float) and value > MAX_COUNT and _COUNT_KEY.search(key):
            raise ValueError(f"{key} is {value}, which is over the limit of {MAX_COUNT}")
