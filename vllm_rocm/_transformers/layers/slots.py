"""The places in a model that can hold a quantized weight: a linear layer, an embedding, or a projection of experts."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from vllm_rocm._transformers.layers import embeddings, experts, linears
from vllm_rocm._weights.block.pair import GateAndUp
from vllm_rocm._weights.block.weight import BlockWeight
from vllm_rocm._weights.fp8 import Fp8Weight
from vllm_rocm._weights.quantized import QuantizedWeight

GROUP_SIZES = (128, 64, 32)
QUANTIZED_LAYERS: tuple[Any, ...] = (linears.QuantizedLinear, embeddings.QuantizedEmbedding)

_CHOOSES = re.compile(r"(^|\.)(block_inject_weight|index_qk_proj|masked_embedding\.centroids)$")


class Slot(NamedTuple):
    """Its name is that of the layer, or of the experts' parameter."""

    module: Any
    attribute: str

    @classmethod
    def named(cls, model: nn.Module, name: str) -> "Slot":
        parent, _, last = name.rpartition(".")
        if last in experts.PROJECTIONS and experts.uses_the_interface(owner := model.get_submodule(parent)):
            return cls(owner, last)
        return cls(model.get_submodule(name), "weight")

    @property
    def holds_experts(self) -> bool:
        return self.attribute != "weight"

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.module, nn.Embedding)

    @property
    def weight(self) -> Any:
        return getattr(self.module, self.attribute)

    @property
    def shape(self) -> tuple[int, int]:
        """As one matrix."""
        if not self.holds_experts:
            return tuple(self.weight.shape)
        m, k = experts.expert_shape(self.module, self.attribute)
        return experts.sizes_of(self.module)[0] * m, k

    def matrix(self) -> Tensor:
        """The dense weight."""
        rows = experts.rows_of(self.module, self.attribute) if self.holds_experts else self.weight
        return rows.detach().reshape(self.shape)

    def install(self, weight: Any) -> None:
        """Slots that are given the same weight are tied."""
        takes_the_dtype = isinstance(weight, BlockWeight) or (isinstance(weight, Fp8Weight) and self.is_embedding)
        # While experts are loaded, their module has no dense weight to ask.
        if takes_the_dtype and not self.holds_experts and self.weight.dtype.is_floating_point:
            # Some models cast their activations to a weight's dtype, and no kernel takes them in float32.
            weight._replaced_dtype = self.weight.dtype
        if self.holds_experts:
            experts.install_quantized_experts(self.module, self.attribute, weight)
        elif self.is_embedding:
            embeddings.install_quantized_embedding(self.module, weight)
        else:
            linears.install_quantized(self.module, weight)

    def install_dense(self, matrix: Tensor) -> None:
        if self.holds_experts:
            experts.install_dense_experts(self.module, self.attribute, matrix)
        elif self.is_embedding:
            embeddings.install_dense_embedding(self.module, matrix)
        else:
            linears.install_dense(self.module, matrix)


def _expert_slots(modules: Iterable[tuple[str, Any]]) -> dict[str, Slot]:
    return {
        f"{name}.{projection}".lstrip("."): Slot(module, projection)
        for name, module in modules
        for projection in experts.PROJECTIONS
    }


def stays_dense(model: nn.Module, name: str) -> bool:
    """Whether the layer is small, and chooses or weighs experts, keys, streams or tokens, where errors count most."""
    return experts.is_router(model, name) or _CHOOSES.search(name) is not None


def dense_slots(model: nn.Module) -> dict[str, Slot]:
    """Those whose weight can be replaced."""
    layers = linears.replaceable_linears(model).items()
    slots = {name: Slot(layer, "weight") for name, layer in layers if not stays_dense(model, name)}
    slots |= _expert_slots(experts.our_experts(model).items())
    untied = linears.untied_parameters(model)
    return {name: slot for name, slot in slots.items() if id(slot.weight) in untied}


def quantized_weights(model: nn.Module) -> dict[str, Any]:
    """By the names of their slots. A tied weight is there under each."""
    modules: list[tuple[str, Any]] = list(model.named_modules())
    weights = {name: module.weight for name, module in modules if isinstance(module, QUANTIZED_LAYERS)}
    stacks = _expert_slots((name, module) for name, module in modules if isinstance(module, experts.AcceleratedExperts))
    return weights | {
        name: slot.weight for name, slot in stacks.items() if isinstance(slot.weight, QuantizedWeight | GateAndUp)
    }


def formats_of(weights: Iterable[QuantizedWeight | GateAndUp]) -> str:
    parts = (part for weight in weights for part in weight.modules() if isinstance(part, QuantizedWeight))
    return " and ".join(dict.fromkeys(part._format().label for part in parts))


def fitting_group(k: int, wanted: int = GROUP_SIZES[0]) -> int:
    """Where `wanted` does not divide k, the next smaller group that does. 0 means that the layer stays dense."""
    smaller = (size for power in range(wanted.bit_length(), 0, -1) if GROUP_SIZES[-1] <= (size := 2**power) < wanted)
    return next((size for size in (wanted, *smaller) if size > 0 and k % size == 0), 0)


def int4_groups(model: nn.Module) -> dict[str, int]:
    """The group size of each slot that int4 can take."""
    slots = dense_slots(model).items()
    fitting = ((name, slot) for name, slot in slots if not slot.holds_experts or _has_whole_words(slot.module))
    return {name: group for name, slot in fitting if (group := fitting_group(slot.shape[1]))}


def _has_whole_words(module: Any) -> bool:
    """Eight rows share a word of zero points, and a checkpoint holds each expert's apart."""
    return all(size % 8 == 0 for size in experts.sizes_of(module)[1:])
