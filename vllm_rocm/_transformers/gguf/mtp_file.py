"""An MTP layer in a file of its own, as llama.cpp's converter writes it with --mtp.

Such a file has the whole model's keys and the layer's tensors. It also has the embeddings and the head, which we skip.
"""

import copy
import re
import warnings
from collections.abc import Callable
from pathlib import Path

from vllm_rocm._runtime.text import one_line
from vllm_rocm._transformers.gguf.description import ModelDescription, describe_file
from vllm_rocm._transformers.gguf.files import GgufFile
from vllm_rocm._transformers.gguf.keys import Keys
from vllm_rocm._transformers.gguf.locations import fetch, mtp_files, repository_of, without_type

_SIZES = (
    "embedding_length",
    "feed_forward_length",
    "attention.head_count",
    "expert_count",
    "expert_feed_forward_length",
)


def load_mtp_file(file: GgufFile, description: ModelDescription, load: Callable[[ModelDescription], None]) -> None:
    """Calls `load` with the model and the layer of each of its MTP files, until a call succeeds.

    The model works without the layer, so a failure is only a warning.
    """
    repository = repository_of(file.name, file.gguf_file)
    try:
        names = mtp_files(file.path, repository)
    except OSError as error:
        _warn(f"no MTP file could be looked for: {error}")
        return
    of_other_models: set[str] = set()
    for name in names:
        if repository and without_type(name) in of_other_models:  # It would be downloaded in vain.
            continue
        try:
            other = GgufFile(fetch(repository, name) if repository else Path(name))
            if _is_same_model(file, description, other):
                load(_with_layer_of(file, description, other))
                return
            of_other_models.add(without_type(name))
        except (OSError, ValueError, RuntimeError) as error:  # The last is for full memory, or a failed download.
            _warn(f"the MTP file {name} is not used: {error}")


def _warn(message: str) -> None:
    warnings.warn(f"vllm_rocm: {one_line(message)}", stacklevel=1)


def _is_same_model(file: GgufFile, description: ModelDescription, other: GgufFile) -> bool:
    if (other.architecture, _model_name(other)) != (file.architecture, _model_name(file)):
        return False
    ours, theirs = (Keys(each.keys, f"{file.architecture}.") for each in (file, other))
    layers = theirs.count("block_count") - theirs.count("nextn_predict_layers", 0, least=0)
    shared = [key for key in _SIZES if key in ours and key in theirs]
    if layers != description.text_settings["num_hidden_layers"]:
        return False
    if any(ours.size(key, least=0) != theirs.size(key, least=0) for key in shared):
        return False
    embeddings = other.tensors().get("token_embd.weight")
    return embeddings is None or embeddings.shape == description.tensors["token_embd.weight"].shape


def _model_name(file: GgufFile) -> str:
    """The converter makes "Qwen3 Next" of a folder's name, and a publisher may type "qwen3-next"."""
    return re.sub(r"[-_ ]", "", str(file.keys.get("general.name", ""))).casefold()


def _with_layer_of(file: GgufFile, description: ModelDescription, other: GgufFile) -> ModelDescription:
    """The layer follows the model's config. Its own keys count its layers, and are refused as a model's would be."""
    first = description.text_settings["num_hidden_layers"]
    its_own = {name: tensor for name, tensor in other.tensors().items() if _layer_of(name) >= first}
    joined = copy.copy(file)
    joined.keys = file.keys | {key: value for key, value in other.keys.items() if not key.startswith("tokenizer.")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The model's own keys have given these.
        whole = describe_file(joined, description.tensors | its_own)
    if not whole.mtp_layers:
        raise ValueError("it holds no MTP layer")
    return description._replace(tensors=whole.tensors, mtp_layers=whole.mtp_layers)


def _layer_of(name: str) -> int:
    found = re.match(r"blk\.(\d+)\.", name)
    return int(found[1]) if found else -1
