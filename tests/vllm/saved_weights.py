"""usage: python -m tests.vllm.saved_weights FOLDER ARCHITECTURE ...

Saves each architecture as the default recipe rounds it, and in 16 bits with the same values. vLLM loads both, and
`FOLDER/verdicts.json` says whether its weights are then the same.
"""

import json
import sys
from pathlib import Path

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from tests import every_family
from vllm_rocm import Int4Weight, accelerate
from vllm_rocm._transformers.layers.slots import Slot, quantized_weights

HEADS = ("rounded head", "dense head")
# Published configs have these, and vLLM reads them. transformers implies them.
IMPLIED = {
    "topk_method": "noaux_tc",
    "head_dim": 32,
    "rotary_dim": 32,
    "norm_topk_prob": True,
    "first_k_dense_replace": 1,
    "score_func": "sigmoid",
}
UNWRITTEN = 77
SAME = "the same"
RAISES = "vLLM raises"
UNTESTED = "untested"


class LoadedError(Exception):
    """Carries the parameters out before vLLM repacks them."""


def start_vllm(folder):
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.workspace import init_workspace_manager

    import tools.fake_rocm.cpu_worker

    registry._run_in_subprocess = lambda inspect: inspect()  # It would import vLLM a second time.
    load_general_plugins()
    init_workspace_manager(torch.device("cpu"))
    for name in ("gelu_new", "gelu_quick", "relu_squared", "mul_and_silu", "silu_and_mul_with_clamp"):
        setattr(torch.ops._C, name, None)  # Layers look these up as they are built, and nothing runs here.
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
    tools.fake_rocm.cpu_worker.get_tp_group().device = torch.device("cpu")
    load_weights = DefaultModelLoader.load_weights

    def load_and_stop(loader, model, config):
        for parameter in model.parameters():
            parameter.data.fill_(UNWRITTEN)
        load_weights(loader, model, config)
        raise LoadedError({name: parameter.data for name, parameter in model.named_parameters()})

    DefaultModelLoader.load_weights = load_and_stop


def with_implied_settings(config):
    text = config.get_text_config()
    vars(text).update({name: value for name, value in IMPLIED.items() if name not in {*dir(type(text)), *vars(text)}})
    return config


def parameters_in_vllm(folder):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model

    options = {"dtype": "bfloat16", "skip_tokenizer_init": True, "max_model_len": 64, "enforce_eager": True}
    config = EngineArgs(str(folder), hf_overrides=with_implied_settings, **options).create_engine_config()
    try:
        with set_current_vllm_config(config):
            get_model(vllm_config=config)
    except LoadedError as loaded:
        return loaded.args[0]


def dequantized(parameters, name, like):
    parts = [parameters.get(f"{name}_{part}") for part in ("packed", "scale", "zero_point")]
    if like.dim() == 3:
        parts = [part if part is None else part.flatten(0, 1) for part in parts]
    words, scales, _ = parts
    if words.nbytes == like.numel():
        return ((words.view(torch.uint8).float() - 128) * scales).to(like.dtype).view(like.shape)
    return Int4Weight.from_compressed_tensors(*parts).dequantize().view(like.shape)


def verdict(model, folder, head):
    # This gives the tensors the names that the family's published checkpoints have.
    model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
    model.save_pretrained(folder / "dense")
    dense, model = (type(model).from_pretrained(folder / "dense") for _ in range(2))
    for name, weight in quantized_weights(accelerate(model, int4=True)).items():
        # vLLM refuses a quantized head in some families, which would hide what it does with their other layers.
        for each in (dense, model) if name.endswith("lm_head") and head == "dense head" else (dense,):
            Slot.named(each, name).install_dense(weight.dequantize().bfloat16())
    for each in (dense, model):
        each.tie_weights()
    dense.save_pretrained(folder / "twin")
    model.save_pretrained(folder / "int4")
    try:
        expected = parameters_in_vllm(folder / "twin")
    except Exception as error:
        return f"{UNTESTED}: vLLM does not load the dense model: {error!r}"
    try:
        loaded = parameters_in_vllm(folder / "int4")
    except Exception as error:
        return f"{RAISES}: {error!r}"
    for name, values in expected.items():
        is_packed = f"{name}_packed" in loaded
        ours = dequantized(loaded, name, values) if is_packed else loaded.get(name)
        if not (values == UNWRITTEN).all() and (ours is None or not torch.equal(ours, values)):
            return f"{name} differs"
    return SAME


def main(folder, *architectures):
    torch.manual_seed(0)
    start_vllm(folder)
    from vllm.model_executor.models import ModelRegistry

    verdicts = {}
    for name in architectures:
        model = every_family.small_model(name) if name in ModelRegistry.get_supported_archs() else None
        for head in HEADS:
            place = Path(folder, name, head)
            untested = f"{UNTESTED}: vLLM lacks it, or it can't be built small"
            verdicts[f"{name}, {head}"] = untested if model is None else verdict(model.bfloat16(), place, head)
    Path(folder, "verdicts.json").write_text(json.dumps(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
