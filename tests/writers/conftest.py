import shutil

import pytest

from tests.writers.llama_cpp import LlamaCpp


@pytest.fixture(scope="session")
def llama_cpp():
    if not shutil.which("micromamba"):
        pytest.skip("it fetches llama.cpp's tools with micromamba")
    return LlamaCpp()
