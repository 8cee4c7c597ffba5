from importlib import metadata

import pytest

from vllm_rocm._vllm.hooks import KNOWN_VERSION

one_card = pytest.mark.parametrize("card", ["gfx1030"], indirect=True)
needs_known_release = pytest.mark.skipif(
    not any(found.version == KNOWN_VERSION for found in metadata.distributions(name="vllm")),
    reason=f"needs the hooks of vLLM {KNOWN_VERSION}",
)
