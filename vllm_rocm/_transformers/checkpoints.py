"""`load_quantized`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._runtime.dtypes import HALVES, dtype_name
from vllm_rocm._transformers.accelerate import accelerate
from vllm_rocm._transformers.folders import Shards, read_config, read_json
from vllm_rocm._transformers.linears import install_int4
from vllm_rocm._transformers.schemes import Scheme, scheme_of


def load_quantized(
    folder: str | os.PathLike[str], dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Any:
    """Loads a 4-bit GPTQ, AWQ or compressed-tensors checkpoint. No weight is made dense.

    Args:
        folder: Holds `config.json` and the safetensors files.
        dtype: Of the activations and the unquantized weights. The default is the config's if that has 16 bits, and
            otherwise float16.
        device: Where the model goes. The default is torch's.

    Returns:
        The transformers model, accelerated and in eval mode.

    Raises:
        FileNotFoundError: if `folder` is not a folder.
        ValueError: if the checkpoint can't be loaded. The message names the cause.
        ModuleNotFoundError: without the `transformers` extra.
    """
    if dtype not in (None, *HALVES, torch.float32):
        raise ValueError(f"load_quantized: dtype is {dtype!r}; expected torch.float16, bfloat16 or float32")
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"load_quantized: {folder} is not a folder")
    try:
        return _load(Path(folder), dtype, torch.get_default_device() if device is None else torch.device(device))
    except ModuleNotFoundError as error:
        cure = "In vllm_rocm's checkout, run: pip install '.[transformers]'"
        raise ModuleNotFoundError(f"load_quantized needs {error.name}. {cure}", name=error.name) from error
    except ValueError as error:
        raise ValueError(f"can't load {folder}: {error}") from error


def _load(folder: Path, dtype: torch.dtype | None, device: torch.device) -> Any:
    import transformers

    config, settings = read_config(folder)
    if settings is None:
        raise ValueError("config.json has no quantization_config; for a dense model, use accelerate(model, int4=True)")
    scheme = scheme_of(settings)
    shards = Shards(folder)
    model = skeleton(config, dtype, device)
    for name, module in list(model.named_modules()):
        if f"{name}.{scheme.required[0]}" in shards.left:
            _load_int4(name, module, scheme, shards, device)
    _load_dense(model, shards, device)
    if extra := sorted(name for name in shards.left if not name.endswith("rotary_emb.inv_freq")):
        raise ValueError(f"the model of config.json has no place for {len(extra)} of its tensors, such as {extra[0]}")
    if (path := folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(path))
    return accelerate(model)


def skeleton(settings: dict[str, Any], dtype: torch.dtype | None, device: torch.device) -> Any:
    """The model with its weights on the meta device, and the buffers that no file holds computed."""
    import transformers

    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"config.json's model_type is {kind!r}, which transformers does not know")
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(dict(settings))
        dtype = dtype or (config.dtype if config.dtype in HALVES else torch.float16)
        # transformers' sdpa attention would drop the softcap.
        options = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    except Exception as error:  # A bad field raises whatever the line that first uses it does.
        cause = f"it does not know {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"transformers can't build the model of config.json: {cause}") from error

    stored = model.state_dict()
    computed = [name for name, _ in model.named_buffers(remove_duplicate=False) if name not in stored]
    for name in computed:
        blank = model.get_buffer(name)
        _assign(model, name, torch.full_like(blank, torch.nan if blank.is_floating_point() else -1, device=device))
    model.initialize_weights()
    for name in computed:
        buffer = model.get_buffer(name)
        if buffer.numel() and (buffer.isnan() | (buffer == -1)).all():
            raise ValueError(f"transformers does not say how to compute the buffer {name}")
    return model.eval()


def _load_int4(name: str, module: nn.Module, scheme: Scheme, shards: Shards, device: torch.device) -> None:
    if type(module) is not nn.Linear:
        raise ValueError(f"{name} is quantized, and is a {type(module).__name__}; only linear layers can be")
    present = (part for part in scheme.optional if f"{name}.{part}" in shards.left)
    tensors = {part: shards.take(f"{name}.{part}").to(device) for part in dict.fromkeys((*scheme.required, *present))}
    try:
        weight = scheme.convert(**tensors)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if weight.shape != module.weight.shape:
        raise ValueError(
            f"{name} holds {list(weight.shape)} values of 4 bits, and config.json gives it "
            f"{list(module.weight.shape)}; it has another bit width, or is of another model"
        )
    # Some GPTQ writers give every layer a bias.
    if module.bias is None and f"{name}.bias" in shards.left and shards.take(f"{name}.bias").any():
        raise ValueError(f"{name} has a bias, and config.json gives it none")
    install_int4(module, weight)


def _load_dense(model: nn.Module, shards: Shards, device: torch.device) -> None:
    tied: dict[Tensor, list[str]] = {}
    for name, blank in model.state_dict(keep_vars=True).items():
        if blank.is_meta:
            tied.setdefault(blank, []).append(name)
    for blank, names in tied.items():
        first = next((name for name in names if name in shards.left), names[0])
        shared = _like(blank, first, shards.take(first), device)
        for name in names:
            own = _like(blank, name, shards.take(name), device) if name in shards.left else shared
            _assign(model, name, shared if own is shared or torch.equal(own, shared) else own)


def _like(blank: Tensor, name: str, stored: Tensor, device: torch.device) -> Tensor:
    fits = stored.dtype in (*HALVES, torch.float32) if blank.is_floating_point() else stored.dtype == blank.dtype
    if stored.shape != blank.shape or not fits:
        raise ValueError(
            f"{name} is {dtype_name(stored.dtype)} {list(stored.shape)}, and config.json gives it "
            f"{dtype_name(blank.dtype)} {list(blank.shape)}"
        )
    tensor = stored.to(device, blank.dtype, copy=True)  # A copy, so that the file may change or go.
    if not isinstance(blank, nn.Parameter):
        return tensor
    if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity as {dtype_name(tensor.dtype)}")
    return nn.Parameter(tensor, requires_grad=False)


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
