"""Serves code that reads a layer's `.weight` and does not call the layer, as Mamba does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vllm_rocm._runtime import torch_internals
from vllm_rocm._runtime.torch_internals import tree_leaves, tree_map_only
from vllm_rocm._runtime.trace import record_fallback

# `data` is left out, since it is what code writes a weight through.
_VIEWS = {
    "T", "mT", "t", "transpose", "permute", "view", "reshape", "contiguous", "squeeze", "unsqueeze", "split", "chunk",
    "size",
}  # fmt: skip


@torch_internals.constant_result
def _name_of(function: Callable[..., Any]) -> str:
    """torch.compile can't read a built-in function's name."""
    return function.__name__


def _refuse_a_write(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name = _name_of(function)
    in_place = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
    target = (args[0] if args else kwargs.get("tensor")) if in_place else kwargs.get("out")
    if isinstance(target, ReadsAsTensor):
        raise TypeError(f"{name} would write to a quantized weight, which is read-only")
    if isinstance(target, ReadOnlyCopy):
        raise TypeError(f"{name} would write to a copy of a weight, which is read-only; use load_state_dict")


class ReadOnlyCopy(Tensor):
    """What looks like a view of a weight. It is a copy, so a write to it would be lost without a word."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        _refuse_a_write(function, args, kwargs or {})
        with torch_internals.without_subclass_functions():
            results = function(*args, **kwargs or {})
            if torch.compiler.is_compiling() or not any(map(torch.is_tensor, tree_leaves(results))):
                return results
            copies = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]

            def guarded(result: Tensor) -> Tensor:
                is_view = any(torch_internals.shares_memory(result, each) for each in copies)
                return result.as_subclass(cls) if is_view else result

            return tree_map_only(Tensor, guarded, results)

    def _refuse_an_operator(self, other: Any) -> Any:
        """torch would turn the error into NotImplemented, and Python would then rebind the name without a word."""
        return self.copy_(other)

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __iand__ = __ior__ = __ixor__ = _refuse_an_operator

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is stored or copied is a plain tensor."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


class ReadsAsTensor(nn.Module):
    """A quantized weight that torch's functions take as its dense values, made anew at each use."""

    def _dense(self, dtype: torch.dtype | None) -> Tensor:
        raise NotImplementedError

    def _read(self, dtype: torch.dtype | None = None) -> Tensor:
        record_fallback("a quantized weight was read as a tensor, so it was dequantized")
        return self._dense(dtype)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        _refuse_a_write(function, args, kwargs)
        floats = (t.dtype for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.is_floating_point())
        dtype = next(floats, None)
        args, kwargs = tree_map_only(ReadsAsTensor, lambda weight: weight._read(dtype), (args, kwargs))
        return function(*args, **kwargs)

    def __matmul__(self, other: Tensor) -> Tensor:
        return self._read(other.dtype) @ other

    def __getitem__(self, index: Any) -> Tensor:
        return self._read().as_subclass(ReadOnlyCopy)[index]

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") and not name.startswith("_") and hasattr(Tensor, name):
            raise AttributeError(f"{name} would write to a quantized weight, which is read-only")
        return getattr(self._read().as_subclass(ReadOnlyCopy), name) if name in _VIEWS else super().__getattr__(name)
