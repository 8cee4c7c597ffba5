import pytest

from tools.build import BuildError, toolchain


@pytest.fixture(scope="session")
def hip():
    try:
        return toolchain.find_hip(["gfx1030", "gfx942"])
    except BuildError as error:
        pytest.skip(str(error))
