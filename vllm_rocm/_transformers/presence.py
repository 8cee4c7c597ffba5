"""Whether transformers is in play, asked without the seconds that importing it takes."""

import sys

from torch import nn
from torch.torch_version import TorchVersion

_FLOOR = "5.27"


def has_transformers_code(model: nn.Module) -> bool:
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return any(kind.__module__.startswith("transformers.") for kind in kinds)


def has_transformers_models() -> bool:
    """Whether this process may hold one."""
    return "transformers.modeling_utils" in sys.modules and not why_transformers_is_too_old()


def why_transformers_is_too_old() -> str | None:
    """transformers must have been imported."""
    version = sys.modules["transformers"].__version__
    return (
        f"transformers is {version}; expected {_FLOOR} or later" if TorchVersion(version) < f"{_FLOOR}.dev0" else None
    )
