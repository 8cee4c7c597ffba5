"""Builds a config's model on the meta device."""

import copy
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.utils.hooks import RemovableHandle

MAX_MODULES = 1 << 17
_MAX_COMPUTED_BYTES = 1 << 31


def is_known(kind: object) -> bool:
    return isinstance(kind, str) and kind in transformers.CONFIG_MAPPING


def config_of(settings: dict[str, Any]) -> Any:
    kind = settings.get("model_type")
    if not is_known(kind):
        raise ValueError(f"config.json's model_type is {kind!r}, which transformers does not know")
    try:
        config_class = transformers.CONFIG_MAPPING[kind]
        config = config_class.from_dict(config_class._decode_special_floats(settings))  # That makes a copy.
    except Exception as error:
        raise _cannot_build(error) from error
    # These would have transformers fetch code, or look for other files.
    for key in ("auto_map", "transformers_weights", "fusion_config"):
        config.__dict__.pop(key, None)
    # transformers' sdpa attention would drop the softcap.
    has_softcap = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    config._attn_implementation = "eager" if has_softcap or config.output_attentions else None
    return config


def skeletons(config: Any, dtype: torch.dtype, whole_first: bool = False) -> Iterator[Any]:
    """The causal language model, and then for a multimodal config the whole model. There is at least one."""
    makers = (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText)
    fitting = [maker.from_config for maker in makers if type(config) in maker._model_mapping]
    # The text models of a few multimodal families have no auto class.
    names = [name for name in map(str, config.architectures or ()) if name.endswith("ForCausalLM")]
    named: list[Any] = [getattr(transformers, name, None) for name in names]
    fitting = fitting or [kind._from_config for kind in named if getattr(kind, "config_class", None) is type(config)]
    if not fitting:
        raise ValueError(f"the model_type {config.model_type} is unsupported: it has no causal language model")
    for make in reversed(fitting) if whole_first else fitting:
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
