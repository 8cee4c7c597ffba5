"""Makes the real vLLM believe that it runs on ROCm, with the platform that the engine's tests use."""

import importlib
import os
from types import SimpleNamespace
from unittest import mock

ARCHS = ("gfx1030", "gfx1151", "gfx942")


def pretend(arch):
    """The first call must come before vLLM's layers are imported."""
    os.environ["TRITON_INTERPRET"] = "1"  # So vLLM's Triton kernels run on CPU tensors, as the reference.
    os.environ["VLLM_TRITON_FORCE_FIRST_CONFIG"] = "1"  # Autotuning needs a card to time on.
    from vllm import platforms

    with mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(gcnArchName=arch)):
        from vllm.platforms import rocm

        from tools.fake_rocm import platforms as fake

        if arch != rocm._GCN_ARCH:
            importlib.reload(rocm)  # It works out its arch flags on import.
            importlib.reload(fake)
    if platforms._current_platform is not None and platforms._current_platform.is_rocm():
        platforms._current_platform.__class__ = fake.CpuPlatform  # The old class has cached the capability.
        return
    platforms._current_platform = fake.CpuPlatform()
    with mock.patch.dict(os.environ, HIP_VISIBLE_DEVICES=""):  # Or vLLM drops Triton for want of a driver.
        importlib.import_module("vllm.triton_utils")
    importlib.import_module("tools.fake_rocm.plugin").stand_in_for_torchvision()
    for stand_ins in ("cpu_ops", "triton_interpreter"):
        importlib.import_module(f"tools.fake_rocm.{stand_ins}").install()
