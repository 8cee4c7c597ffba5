"""What a checkpoint's quantization settings mean."""

from collections.abc import Callable
from dataclasses import dataclass

from vllm_rocm._transformers.layouts import Layout, Parts
from vllm_rocm._transformers.storage import DENSE, Storage

ACTIVATIONS = "activations"
KV_CACHE = "KV cache"

# These tensors only say how to round other values as the model runs, so a model that does not round needs none.
_CALIBRATIONS = {
    "input_scale": ACTIVATIONS, "input_zero_point": ACTIVATIONS, "input_scale_ub": ACTIVATIONS,
    "activation_scale": ACTIVATIONS, "output_scale": ACTIVATIONS, "output_zero_point": ACTIVATIONS,
    "q_scale": ACTIVATIONS, "q_zero_point": ACTIVATIONS, "prob_scale": ACTIVATIONS,
    "k_scale": KV_CACHE, "k_zero_point": KV_CACHE, "v_scale": KV_CACHE, "v_zero_point": KV_CACHE, "kv_scale": KV_CACHE,
}  # fmt: skip


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint stores its quantized layers.

    Attributes:
        layouts: Those that the settings name.
        storage_of: From the settings alone, for a layer's name.
        also_quantized: What the settings quantize beside the weights. None if the format has only weights.
        needs_bf16: The format's models outgrow float16, and their configs may name no dtype.
    """

    layouts: tuple[Layout, ...]
    storage_of: Callable[[str], Storage] = lambda _: DENSE
    also_quantized: frozenset[str] | None = None
    needs_bf16: bool = False

    def layout_of(self, blanks: Parts) -> Layout | None:
        """None for a dense layer. The tensors decide, since the settings may name layers as another library does."""
        claims = [layout for layout in self.layouts if layout.claims(blanks)]
        return max(claims, key=lambda layout: blanks[layout.required[0]].dtype == layout.code_dtype, default=None)

    def calibrated_by(self, tensor: str) -> str | None:
        """What a tensor for which the model has no place would have quantized, if anything."""
        return None if self.also_quantized is None else _CALIBRATIONS.get(tensor.rpartition(".")[2])


def is_in_a_block(layer: str) -> bool:
    return any(step.isdigit() for step in layer.split("."))


def text_name(layer: str) -> str:
    """A multimodal checkpoint's name for a layer, as its text model has it."""
    return layer.replace("language_model.", "")
