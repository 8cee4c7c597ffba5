"""vLLM's worker, on an NVIDIA GPU."""

from typing import Any

from triton.runtime.jit import JITFunction
from vllm.v1.worker import gpu_worker

from tools.fake_rocm.launch_lists import listing_launches

_AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
_run = JITFunction.run


def _run_without_amd_options(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Triton's NVIDIA backend refuses the tuning options of its AMD backend."""
    options = {name: value for name, value in kwargs.items() if name not in _AMD_OPTIONS or name in kernel.arg_names}
    return _run(kernel, *args, **options)


JITFunction.run = _run_without_amd_options


class Worker(gpu_worker.Worker):
    def compile_or_warm_up_model(self) -> Any:
        with listing_launches(self.rank):  # A graph's kernels are seen only while it is captured.
            return super().compile_or_warm_up_model()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with listing_launches(self.rank):
            return super().execute_model(*args, **kwargs)
