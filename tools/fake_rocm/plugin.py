"""The `vllm.platform_plugins` entry point."""

import os
import sys
from unittest import mock

from tools import fake_rocm


def choose_platform() -> str:
    stand_in_for_torchvision()
    return f"tools.fake_rocm.platforms.{'Cpu' if os.environ[fake_rocm.DEVICE] == 'cpu' else 'Nvidia'}Platform"


def stand_in_for_torchvision() -> None:
    """Even Qwen3.5's text model imports it, and PyPI's does not load beside a torch for the CPU alone."""
    from transformers.utils import is_torchvision_available

    if not is_torchvision_available():  # transformers remembers this answer.
        for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.v2"):
            sys.modules.setdefault(name, mock.MagicMock(__spec__=None))
