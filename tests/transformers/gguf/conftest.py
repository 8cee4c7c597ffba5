import pytest

from tests.transformers.gguf.cases import source_model
from tests.transformers.gguf.converter import converted


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def contents():
    return converted(source_model("llama")).quantized("Q8_0")
