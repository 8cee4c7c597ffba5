"""Runs vLLM's unedited engine on its ROCm paths where there is no AMD card: on an NVIDIA GPU, or on the simulator.

A platform plugin selects vLLM's own RocmPlatform, and a stand-in for AMD's management library names the arch.
"""

import os
from pathlib import Path

from tools.build.archs import ROOT

ARCH = "FAKE_ROCM_ARCH"
DEVICE = "FAKE_ROCM_DEVICE"
LAUNCHES = "FAKE_ROCM_LAUNCHES"  # A folder, in which each worker lists the kernels of ours that it launches.
MODEL, SAMPLING = "model", "sampling"  # The stages of a step that have a list each. A drafter runs in the second.

_ENTRY_POINTS = """
[vllm.platform_plugins]
fake_rocm = tools.fake_rocm.plugin:choose_platform

[vllm.general_plugins]
vllm_rocm = vllm_rocm._vllm.plugin:register
"""
_ON_LOOPBACK_ALONE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_WITHOUT_A_GPU = {
    "TRITON_INTERPRET": "1",
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # Autotuning needs a card to time on.
    "HIP_VISIBLE_DEVICES": "",  # With a card in sight and no driver, vLLM would drop Triton.
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
}


def environment(folder: Path, arch: str, device: str) -> dict[str, str]:
    """For a process that starts the engine. `folder` is a scratch folder of its own, and `device` "cpu" or "cuda"."""
    metadata = folder / "site/fake_rocm-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text("Name: fake_rocm\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(_ENTRY_POINTS)
    paths = metadata.parent, Path(__file__).parent / "site", ROOT, os.environ.get("PYTHONPATH")
    variables = {
        ARCH: arch,
        DEVICE: device,
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "OMP_NUM_THREADS": "1",
    }
    if device == "cpu":
        variables |= {"VLLM_ROCM_SIMULATE": arch, **_WITHOUT_A_GPU}
    return {**os.environ, **_ON_LOOPBACK_ALONE, **variables}


def launched(folder: Path, stage: str = MODEL) -> list[set[str]]:
    """The kernels of each worker, from the folder that LAUNCHES named."""
    return [set(path.read_text().splitlines()) for path in sorted(folder.glob(f"{stage}*.txt"))]
