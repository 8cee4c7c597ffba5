"""`vllm-rocm quantize`."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from vllm_rocm._cli.common import Half, Json
from vllm_rocm._cli.messages import bad_parameter, fail, fail_without, notice, transformers_as_text
from vllm_rocm._runtime.text import printable
from vllm_rocm._transformers.accelerate import swap_layers
from vllm_rocm._transformers.coverage import Coverage, parts_of
from vllm_rocm._transformers.folders import TOKENIZER_FILES, Folder
from vllm_rocm._transformers.slots import quantize_weight, quantized_weights
from vllm_rocm._weights.int4 import Int4Weight

_SHARD_SIZE = "2GB"
_COPIED_FILES = (
    *TOKENIZER_FILES, "added_tokens.json", "merges.txt", "special_tokens_map.json", "spiece.model",
    "sentencepiece.bpe.model", "tekken.json", "chat_template.jinja", "chat_template.json", "generation_config.json",
    "LICENSE", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
)  # fmt: skip


def quantize(
    model: Annotated[str, typer.Argument(help="A dense model: a hub name or a folder.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write. It must be new or empty.")],
    dtype: Annotated[Half | None, typer.Option(help="Of what stays dense. The default is the model's own.")] = None,
    as_json: Json = False,
) -> None:
    """Round a model's linear layers and experts to int4, and write a compressed-tensors checkpoint. Needs no GPU."""
    try:
        target = out.resolve()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise bad_parameter(f"{out} exists, and is not an empty folder", "--out")
        if target == Path.cwd():
            raise bad_parameter("the current folder can't be replaced; name a new one", "--out")
        source = Folder(model)
        target.parent.mkdir(parents=True, exist_ok=True)
        # Written beside its place and then renamed, so that no failure leaves half a checkpoint.
        with tempfile.TemporaryDirectory(prefix=".vllm_rocm_", dir=target.parent) as staging, transformers_as_text():
            facts = _write(source, Path(staging) / "checkpoint", dtype.dtype if dtype else None)
            (Path(staging) / "checkpoint").replace(target)
    except ModuleNotFoundError as error:
        fail_without(error, "quantize")
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        fail(f"can't quantize {model}: {error}")
    if as_json:
        typer.echo(json.dumps({"model": model, "out": str(out), **facts}, indent=2))
        return
    sizes = f"{facts['bytes'] / 1e6:,.1f} MB, with {facts['int4_layers']} layers in int4"
    typer.echo(f"Wrote {printable(str(out))}: {sizes}")


def _write(source: Folder, folder: Path, dtype: torch.dtype | None) -> dict[str, Any]:
    import safetensors
    import transformers

    from vllm_rocm._transformers.loading import load

    transformers.utils.logging.enable_progress_bar()
    model = load(source, dtype, torch.device("cpu"), rounding=_round, whole=True)
    layers = len(quantized_weights(model))
    if not layers:
        raise ValueError("it has no untied nn.Linear whose width is a multiple of 32")
    swap_layers(model)
    if (coverage := Coverage.of(parts_of(model))).share < 0.5:
        notice(coverage.summary())
    # The source's own generation config is copied, since transformers refuses to save some that it loads.
    model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    try:
        model.save_pretrained(folder, max_shard_size=_SHARD_SIZE, _in_place=True)
    except safetensors.SafetensorError as error:
        raise OSError(f"the weights can't be written: {error}") from error
    for shard in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", shard)  # safetensors lets only the owner read them.
    for name in (*_COPIED_FILES, *source.chat_templates()):
        if (path := source.find(name)) and path.is_file():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        notice(f"{source.name} has no tokenizer files, so the result has none")
    return {"int4_layers": layers, "bytes": sum(path.stat().st_size for path in folder.glob("*.safetensors"))}


def _round(weight: Tensor, group_size: int) -> Int4Weight:
    """A GPU makes the search fast, and holds one layer at a time."""
    return quantize_weight(weight.cuda() if torch.cuda.is_available() else weight, group_size).cpu()
