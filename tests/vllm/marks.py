import pytest

one_card = pytest.mark.parametrize("card", ["gfx1030"], indirect=True)
