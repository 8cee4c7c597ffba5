"""vLLM reads gfx103x as compute capability 10.3, and then takes paths that are meant for NVIDIA's Blackwell."""

from vllm.platforms import current_platform

from vllm_rocm._vllm import hooks


def disown_blackwell() -> None:
    """Only the tests for an exact capability change. vLLM still needs the number for its minimum requirements."""
    if current_platform.is_device_capability_family(100):
        for name in ("is_device_capability", "is_device_capability_family"):
            hooks.replace(current_platform, name, lambda *_, **__: False)
