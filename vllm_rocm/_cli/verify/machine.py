"""The facts about a machine that a report from a real card needs, beyond its results."""

import importlib.metadata
import os
from pathlib import Path

import torch

from vllm_rocm._runtime import hip

# Only these are read, so that a report can be published as it is.
_VARIABLES = (
    "HSA_OVERRIDE_GFX_VERSION",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "VLLM_ROCM_PLUGIN",
    "VLLM_ROCM_SIMULATE",
)
_PACKAGES = ("vllm", "transformers", "rocm-sdk-core")


def details() -> dict[str, object]:
    return {
        "gpus": [_gpu(index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)],
        "hip_runtimes": [Path(path).name for path in hip.mapped()],
        "packages": {name: _version(name) for name in _PACKAGES},
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _gpu(index: int) -> dict[str, object]:
    properties = torch.cuda.get_device_properties(index)
    return {
        "name": properties.name,
        # With its feature suffixes, which say whether ECC and XNACK are on.
        "arch": properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}",
        "multiprocessors": properties.multi_processor_count,
        "memory_mib": properties.total_memory // 2**20,
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
