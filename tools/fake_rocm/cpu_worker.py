"""vLLM's CPU worker, which runs the GPU's model runner on CPU tensors, without vLLM's compiled CPU library."""

import contextlib
import importlib
import sys
from typing import Any
from unittest import mock

import torch
from vllm.distributed import get_tp_group
from vllm.v1.worker import cpu_worker, gpu_worker  # cpu_worker first: it patches torch's streams and events.

from tools.fake_rocm import SAMPLING, cpu_ops, triton_interpreter
from tools.fake_rocm.launch_lists import listing_launches

torch.accelerator.empty_host_cache = lambda: None
torch._C._accelerator_isAllocatorInitialized = lambda: False  # Memory statistics are then empty.
cpu_ops.install()
triton_interpreter.install()
# Gemma 4 imports the compiler's passes even to run eagerly, and they look up ops that exist for GPUs alone.
sys.modules["vllm.compilation.passes.pass_manager"] = mock.MagicMock()


class Worker(cpu_worker.CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        gpu_worker.Worker.__init__(self, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True
        if self.model_config.architecture.startswith("Qwen4"):  # The other models are spared its imports.
            importlib.import_module("tools.fake_rocm.flash_next").install()

    def init_device(self) -> None:
        super().init_device()
        get_tp_group().device = torch.device("cpu")  # On ROCm it names a GPU, to which a loader of experts copies.

    def _scoped_allocator_max_split(self, **_: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # A CPU build of torch has no CUDA allocator to ask.

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with listing_launches(self.rank):
            return super().execute_model(*args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with listing_launches(self.rank, SAMPLING):
            return super().sample_tokens(*args, **kwargs)
