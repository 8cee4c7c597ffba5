"""Whether transformers is in play, asked without the seconds that importing it takes."""

import sys

from torch import nn


def has_transformers_code(model: nn.Module) -> bool:
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return any(kind.__module__.startswith("transformers.") for kind in kinds)


def is_part_of_a_model(model: nn.Module) -> bool:
    """Whether it has transformers' layers and no head. A module does not know its parent."""
    has_head = any(getattr(module, "base_model", module) is not module for module in model.modules())
    return has_transformers_code(model) and not has_head


def why_transformers_is_too_old() -> str | None:
    """transformers must have been imported."""
    version = sys.modules["transformers"].__version__
    return f"transformers is {version}; expected 5 or later" if int(version.partition(".")[0]) < 5 else None
