"""For a quantized linear layer, vLLM takes the first kernel of a list that says that it can implement the layer."""

from typing import Any, ClassVar

import torch
from torch import nn
from vllm import envs
from vllm.platforms import PlatformEnum

from vllm_rocm._vllm import report, self_check
from vllm_rocm._vllm.policy import Policy


class ListedKernel:
    """Goes before a kernel class of vLLM's. It is first in its list, and declines what a kernel behind it keeps."""

    family: ClassVar[str]
    policy: ClassVar[Policy]
    rivals: ClassVar[tuple[Any, ...]]

    @classmethod
    def lead(cls, kernels: dict[Any, list[Any]], policy: Policy) -> None:
        """`register_linear_kernel` would put it last, behind a Triton kernel that takes everything."""
        cls.policy = policy
        cls.rivals = tuple(kernels[PlatformEnum.ROCM])
        kernels[PlatformEnum.ROCM].insert(0, cls)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # It is only listed when the build covers every card.

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        reason = cls.unsupported(config)
        if not reason and not cls.has_won(config):
            reason = cls.policy.why_vllm_keeps(first_able(cls.rivals, config))
        reason = reason or self_check.why_not(cls.family, cls.dtype_of(config))
        return not report.leaves(cls.family, reason), reason

    @classmethod
    def unsupported(cls, config: Any) -> str | None:
        return None

    @classmethod
    def has_won(cls, config: Any) -> bool:
        return False

    @classmethod
    def dtype_of(cls, config: Any) -> torch.dtype:
        return torch.get_default_dtype()  # vLLM builds a model under its dtype.

    @classmethod
    def serves(cls, layer: nn.Module) -> bool:
        """A layer's method holds its kernel, or else its scheme does, each under a name of its own."""
        holders = (getattr(layer, name, None) for name in ("quant_method", "scheme"))
        return any(isinstance(value, cls) for holder in holders if holder for value in vars(holder).values())


def first_able(kernels: tuple[Any, ...], config: Any) -> type | None:
    def is_able(kernel: Any) -> bool:
        # vLLM 0.33.0's W4A16 kernels have no `is_supported`.
        is_supported = not hasattr(kernel, "is_supported") or kernel.is_supported()[0]
        return kernel.__name__ not in envs.VLLM_DISABLED_KERNELS and is_supported and kernel.can_implement(config)[0]

    return next(filter(is_able, kernels), None)
