"""A copy of the engine's config, under which a check's layers leave no trace in the model's."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from vllm.config import CompilationMode, CUDAGraphMode, get_current_vllm_config_or_none, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_rocm._vllm import self_check

MAX_TOKENS = 1024

# A check is one rank's own, it is eager and small, and it asks for nothing that would keep a layer from us.
_SETTINGS: dict[str, dict[str, Any]] = {
    "compilation_config": {
        "mode": CompilationMode.NONE,
        "cudagraph_mode": CUDAGraphMode.NONE,
        "static_forward_context": {},
        "static_all_moe_layers": [],
    },
    "kernel_config": {"linear_backend": "auto", "linear_backend_per_quant": None, "enable_jit_warmup": False},
    "parallel_config": {"enable_expert_parallel": False},
    "scheduler_config": {"max_num_seqs": 4, "max_num_batched_tokens": MAX_TOKENS},
    "cache_config": {
        "cache_dtype": "auto",
        "block_size": 16,
        "mamba_block_size": MAX_TOKENS,
        "sliding_window": None,
        "sliding_window_cache_dtype": None,
        "enable_prefix_caching": False,
        "kv_cache_dtype_skip_layers": [],
    },
    "model_config": {"max_model_len": MAX_TOKENS, "quantization_config": None},
}


class Sandbox(NamedTuple):
    config: Any
    dtype: torch.dtype
    device: torch.device

    def build(self, kind: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Under the defaults that vLLM's loader sets."""
        with set_default_torch_dtype(self.dtype), self.device:
            return kind(*args, **kwargs)

    def random(self, *shape: int) -> Tensor:
        """In fp32 on the CPU, for a reference. The check's dtype holds each value exactly."""
        return torch.randn(shape).to(self.dtype).float()

    def on_card(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.dtype)

    def linear(self, tensors: dict[str, Tensor], m: int, k: int, quantization: Any = None) -> Any:
        """A linear layer that has loaded a checkpoint's tensors."""
        options = {"quant_config": quantization, "prefix": "check.up_proj", "return_bias": False}
        layer = self.build(ColumnParallelLinear, k, m, bias="bias" in tensors, **options)
        load(layer, tensors)
        self.build(layer.quant_method.process_weights_after_loading, layer)
        return layer

    def step(self, metadata: Any = None, slot_mapping: Any = None) -> AbstractContextManager[None]:
        """The context of one forward pass. `set_forward_context` would wait for the other data-parallel ranks."""
        return override_forward_context(create_forward_context(metadata, self.config, slot_mapping=slot_mapping))


def load(layer: Any, tensors: dict[str, Tensor], *part: int) -> None:
    for name, tensor in tensors.items():
        parameter = layer.get_parameter(name)
        parameter.weight_loader(parameter, tensor, *part)


def engine_config() -> Any:
    return get_current_vllm_config_or_none() or self_check.engine.config()


@contextmanager
def sandbox(dtype: torch.dtype, device: torch.device) -> Iterator[Sandbox]:
    config = copy.copy(engine_config())
    config.quant_config = config.speculative_config = config.lora_config = None
    for name, settings in _SETTINGS.items():
        part = copy.copy(getattr(config, name))
        # Layers enter themselves in the config's lists and counters.
        values = vars(part) | settings
        vars(part).update({key: copy.copy(v) if isinstance(v, list | dict | set) else v for key, v in values.items()})
        setattr(config, name, part)
    config.model_config.dtype = dtype
    # Each rank holds the whole of its own layers, so none waits for another. Some loaders ask only the group for that.
    alone = copy.copy(parallel_state.get_tp_group())
    alone.world_size, alone.rank_in_group = 1, 0
    with set_current_vllm_config(config), mock.patch.object(parallel_state, "_TP", alone):
        yield Sandbox(config, dtype, device)
