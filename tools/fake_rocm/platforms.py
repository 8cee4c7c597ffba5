"""vLLM's RocmPlatform, with the least that must change for it to run on an NVIDIA GPU, or on CPU tensors."""

from typing import Any

from vllm.platforms.rocm import RocmPlatform


class NvidiaPlatform(RocmPlatform):
    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        config.parallel_config.worker_cls = "tools.fake_rocm.gpu_worker.Worker"
        super().check_and_update_config(config)


class CpuPlatform(RocmPlatform):
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def _no(cls) -> bool:
        return False

    is_pin_memory_available = support_static_graph_mode = is_current_stream_capturing = _no
    use_custom_op_collectives = use_custom_allreduce = _no

    @classmethod
    def _ignore(cls, value: object) -> None:
        pass

    set_device = manual_seed_all = _ignore

    @classmethod
    def device_count(cls) -> int:
        return 4

    @classmethod
    def get_accelerator_view_from_cpu_tensor(cls, tensor: Any) -> Any:
        return tensor

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 40

    @classmethod
    def get_current_memory_usage(cls, device: object = None) -> int:
        return 0

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def get_default_ir_op_priority(cls, config: Any) -> Any:
        from vllm.config.kernel import IrOpPriorityConfig  # vllm.config imports the platform.

        return IrOpPriorityConfig.with_default(["native"])

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        config.parallel_config.worker_cls = "tools.fake_rocm.cpu_worker.Worker"
        config.compilation_config.custom_ops = ["none"]  # Those are compiled for GPUs alone.
        config.compilation_config.compile_sizes = []
        config.scheduler_config.async_scheduling = False
        super().check_and_update_config(config)
