"""Builds what transformers would from a checkpoint's settings: its configs, and its model on the meta device."""

import copy
import itertools
import json
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.hooks import RemovableHandle
from transformers.models.auto import modeling_auto

from vllm_rocm._runtime.torch_internals import tree_leaves
from vllm_rocm._transformers.checkpoint.configs import WEIGHTS_FILE_KEY
from vllm_rocm._transformers.checkpoint.folders import Folder

MAX_MODULES = 1 << 17
_MAX_COMPUTED_BYTES = 1 << 31


def is_known(kind: object) -> bool:
    return isinstance(kind, str) and kind in transformers.CONFIG_MAPPING


def config_of(settings: dict[str, Any]) -> Any:
    kind = settings.get("model_type")
    if not is_known(kind):
        raise ValueError(f"config.json's model_type is {kind!r}, which transformers does not know")
    try:
        with _as_a_file(settings, "config.json") as folder:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise _cannot_build(error) from error
    config.__dict__.pop(WEIGHTS_FILE_KEY, None)  # It describes the files, and not the model.
    # transformers' sdpa attention would drop the softcap.
    has_softcap = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    config._attn_implementation = "eager" if has_softcap or config.output_attentions else None
    return config


def generation_config_of(folder: Folder, model_settings: dict[str, Any]) -> Any:
    """Without a file of their own, the settings of `generate` are those in config.json."""
    settings = folder.read_json("generation_config.json")
    file = "config.json" if settings is None else "generation_config.json"
    try:
        if settings is None:
            config = transformers.GenerationConfig.from_model_config(copy.deepcopy(model_settings))
        else:
            with _as_a_file(settings, file) as copied:
                config = transformers.GenerationConfig.from_pretrained(copied)
    except Exception as error:  # A bad field raises whatever the line that first uses it does.
        raise ValueError(f"transformers refuses {file}: {error}") from error
    # transformers would stumble over these only in the middle of a call.
    defaults = transformers.GenerationConfig._get_default_generation_params()
    for key, value in vars(config).items():
        leaves = [leaf for leaf in tree_leaves(value) if leaf is not None]
        if key.endswith(("_token_id", "_ids", "suppress_tokens")) and any(type(leaf) is not int for leaf in leaves):
            raise ValueError(f"{file}'s {key} is {value!r}; expected a token's number")
        is_number = type(defaults.get(key)) in (int, float) or key.endswith(("_new_tokens", "_p", "_time"))
        if is_number and not isinstance(value, int | float | None):
            raise ValueError(f"{file}'s {key} is {value!r}; expected a number")
    return config


@contextmanager
def _as_a_file(settings: dict[str, Any], name: str) -> Iterator[str]:
    """Only from a file does transformers choose a config's class, and note what the file held."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(json.dumps(settings))
        yield folder


def skeletons(config: Any, dtype: torch.dtype) -> Iterator[Any]:
    """The models that a config may stand for, with its own architecture first. There is at least one."""
    named = [getattr(transformers, name, None) for name in map(str, config.architectures or ())]
    own: list[Any] = [
        kind for kind in named if isinstance(kind, type) and getattr(kind, "config_class", None) is type(config)
    ]
    auto_classes = (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM)
    usual = [auto for auto in auto_classes if type(config) in auto._model_mapping]
    # A checkpoint of the layers alone is a language model too, if its head is tied to its embeddings.
    is_headless = bool(own) and own[0].__name__ in tree_leaves(modeling_auto.MODEL_MAPPING_NAMES)
    if own and not is_headless and not own[0].can_generate():
        usual = []
    makers = [auto.from_config for auto in usual]
    if own:
        makers.insert(len(makers) if is_headless else 0, own[0]._from_config)
    if not makers:
        raise ValueError(f"the model_type {config.model_type} is unsupported: it has no causal language model")
    for make in makers:
        try:
            with torch.device("meta"), _limit_on_modules():
                model = make(copy.deepcopy(config), dtype=dtype)
        except Exception as error:
            raise _cannot_build(error) from error
        yield model


def _limit_on_modules() -> RemovableHandle:
    """Any number in a config may be a count of modules, whatever its name."""
    builder = threading.get_ident()
    count = itertools.count(1)

    def check(*_: object) -> None:
        if threading.get_ident() == builder and next(count) > MAX_MODULES:
            raise ValueError(f"it has more modules than the limit of {MAX_MODULES}")

    return torch.nn.modules.module.register_module_module_registration_hook(check)


def require_small_buffers(model: Any) -> None:
    """No file holds these buffers, so only the config gives their size."""
    computed = dict(model.named_non_persistent_buffers())
    total = sum(buffer.nbytes for buffer in computed.values())
    if total > _MAX_COMPUTED_BYTES:
        largest = max(computed, key=lambda name: computed[name].nbytes)
        raise ValueError(
            f"config.json asks for {total} bytes of buffers such as {largest}, which is over the limit of "
            f"{_MAX_COMPUTED_BYTES}"
        )


def _cannot_build(error: Exception) -> ValueError:
    """A bad field raises whatever the line that first uses it does."""
    cause = f"it does not know {error}" if isinstance(error, KeyError) else error
    return ValueError(f"transformers can't build the model of config.json: {cause}")
