"""`vllm-rocm quantize`."""

import functools
import json
import re
import shutil
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from vllm_rocm._cli.common import Half, Json
from vllm_rocm._cli.messages import bad_parameter, fail, fail_without, notice, transformers_as_text
from vllm_rocm._runtime.dtypes import dtype_name
from vllm_rocm._runtime.staging import staged
from vllm_rocm._runtime.text import printable
from vllm_rocm._transformers.api import swap_layers
from vllm_rocm._transformers.checkpoint.configs import read_config
from vllm_rocm._transformers.checkpoint.folders import TOKENIZER_FILES, Folder
from vllm_rocm._transformers.coverage import Coverage, parts_of
from vllm_rocm._transformers.gguf.locations import is_gguf
from vllm_rocm._transformers.layers.recipes import Options, host_table_formats, is_group_size
from vllm_rocm._transformers.layers.rounding import round_weight
from vllm_rocm._transformers.layers.slots import quantized_weights
from vllm_rocm._weights.quantized import QuantizedWeight
from vllm_rocm._weights.spec import WeightSpec

_SHARD_SIZE = "2GB"
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|onnx_data|h5|msgpack|ot|tflite)(\.index(\.\w+)?\.json)?$"
)


def quantize(
    model: Annotated[str, typer.Argument(help="A dense model: a hub name or a folder.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write. It must be new or empty.")],
    group_size: Annotated[
        int | None,
        typer.Option(metavar="G", help="Give every layer groups of this size, or of the next that divides it."),
    ] = None,
    bits: Annotated[int, typer.Option(metavar="4|8", help="8 puts every layer in 8 bits.")] = 4,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Layers that stay dense, such as lm_head or 'layers.0.*'. May be repeated."
        ),
    ] = None,
    dtype: Annotated[Half | None, typer.Option(help="Of what stays dense. The default is the model's own.")] = None,
    as_json: Json = False,
) -> None:
    """Round a model to a mix of 4 and 8 bits, and write a compressed-tensors checkpoint. Needs no GPU."""
    if bits not in (4, 8):
        raise bad_parameter(f"{bits} is neither 4 nor 8", "--bits")
    if group_size is not None and not is_group_size(group_size):
        raise bad_parameter(f"{group_size} is not a power of two from 32 up", "--group-size")
    options = Options(bits, group_size, keep or ())
    try:
        # A fresh file system has a lost+found.
        if out.exists() and (not out.is_dir() or any(path.name != "lost+found" for path in out.iterdir())):
            raise bad_parameter(f"{out} exists, and is not an empty folder", "--out")
        if is_gguf(model):
            raise ValueError("it is a GGUF model, which runs as it is; to quantize, name the original dense model")
        source = Folder(model)
        with _ending_on_sigterm(), staged(out) as staging, transformers_as_text():
            facts = _write(source, staging.folder, dtype.dtype if dtype else None, options)
    except ModuleNotFoundError as error:
        fail_without(error, "quantize")
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        fail(f"can't quantize {model}: {error}")
    if as_json:
        typer.echo(json.dumps({"model": model, "out": str(out), **facts}, indent=2))
        return
    layers = ", ".join(f"{count} in {format}" for format, count in facts["layers"].items())
    typer.echo(f"Wrote {printable(str(out))}: {facts['bytes'] / 1e6:,.1f} MB. Of its layers, there are {layers}")


@contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """So that what was half written is gone by the time that the command has ended."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _write(source: Folder, folder: Path, dtype: torch.dtype | None, options: Options) -> dict[str, Any]:
    import transformers

    from vllm_rocm._transformers.checkpoint.configs import WEIGHTS_FILE_KEY
    from vllm_rocm._transformers.checkpoint.loading import Rounding, load
    from vllm_rocm._transformers.checkpoint.saving import write_checkpoint, write_config
    from vllm_rocm._transformers.checkpoint.stored import weight_files

    transformers.utils.logging.enable_progress_bar()
    model = load(source, dtype, torch.device("cpu"), rounding=Rounding(options, _round))
    layers = Counter(WeightSpec.of(weight._packed()).format for weight in quantized_weights(model).values())
    if not layers:
        cause = "it has no untied nn.Linear whose width is a multiple of 32"
        raise ValueError("--keep leaves no layer to round" if options.keep else cause)
    tables = host_table_formats(model, options)
    layers.update(spec.format for spec in tables.values())
    swap_layers(model)
    if (coverage := Coverage.of(parts_of(model))).share < 0.5:
        notice(coverage.summary())
    # The source's own settings replace what transformers writes, which leaves some out and refuses others.
    model.generation_config = transformers.GenerationConfig()
    save = functools.partial(model._original.save_pretrained, model)
    added = write_checkpoint(model, save, folder, True, tables_to_round=tables, max_shard_size=_SHARD_SIZE).settings
    (folder / "generation_config.json").unlink(missing_ok=True)
    settings = read_config(source).model
    _copy_other_files(source, folder, {path.name for path in weight_files(source, settings)})
    settings.pop(WEIGHTS_FILE_KEY, None)
    _replace_dtypes(settings, dtype_name(model.dtype))
    settings["dtype"] = dtype_name(model.dtype)
    write_config(folder, settings, added)
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        notice(f"{source.name} has no tokenizer files, so the result has none")
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    return {"int4_layers": layers["int4"], "layers": dict(sorted(layers.items())), "bytes": size}


def _replace_dtypes(settings: dict[str, Any], name: str) -> None:
    """The configs of a multimodal model's parts may each name one too."""
    for key, value in settings.items():
        if key in ("dtype", "torch_dtype") and value is not None:
            settings[key] = name
        elif key.endswith("_config") and isinstance(value, dict):
            _replace_dtypes(value, name)


def _copy_other_files(source: Folder, folder: Path, quantized_files: set[str]) -> None:
    """Other weights, and the subfolders that hold any, are other copies of the model or other models."""
    files = source.files()
    weights = {file for file in files if _WEIGHTS.search(file) and not file.startswith("adapter_model.")}
    other_models = {Path(file).parent for file in weights} - {Path()}
    for file in files:
        if file not in weights and other_models.isdisjoint(Path(file).parents) and (path := source.find(file)):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / file)
    left = {Path(file).parts[0] for file in weights - quantized_files if not file.endswith(".json")}
    if left:
        notice(f"other weights are not copied: {', '.join(sorted(left))}")


def _round(weight: Tensor, spec: WeightSpec) -> QuantizedWeight:
    """A GPU makes the search fast, and holds one layer at a time."""
    return round_weight(weight.cuda() if torch.cuda.is_available() else weight, spec).cpu()
