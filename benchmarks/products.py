"""The four products of a dense layer in int4, against reading their weights."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from benchmarks.common import check_op, cold_time, randn, read_time, table
from vllm_rocm import _plan
from vllm_rocm._ops.core.definition import Arguments, Op
from vllm_rocm._ops.gemm.before_norm import LINEAR_BEFORE_NORM
from vllm_rocm._ops.gemm.fused_linear import FUSED_LINEAR, NO_ACTIVATION, SILU, Linear, flattened
from vllm_rocm._ops.gemm.quantized import QUANTIZED_LINEAR
from vllm_rocm._runtime.timing import microseconds, rotation
from vllm_rocm._weights.packed import PackedWeight
from vllm_rocm._weights.spec import int4_spec
from vllm_rocm._weights.tiling import TILE_ROWS

TOKENS = (1, 4, 8)


class Sizes(NamedTuple):
    hidden: int
    mixer_in: int  # The rows of q, k and v together, or those of DeltaNet's projections.
    mixer_out: int
    width: int

    def shapes(self) -> list[tuple[int, int]]:
        mixer = [(self.mixer_in, self.hidden), (self.hidden, self.mixer_out)]
        return [*mixer, (2 * self.width, self.hidden), (self.hidden, self.width)]


# The cost model was fitted on shapes of the first two, and on none of the others.
MODELS = {
    "Llama-3-8B": Sizes(4096, 6144, 4096, 14336),
    "Qwen3.5-27B": Sizes(5120, 16384, 6144, 17408),
    "Gemma-3-27B": Sizes(5376, 8192, 4096, 21504),
    "Mistral-Small-24B": Sizes(5120, 6144, 4096, 32768),
}


def plain_time(weights: Sequence[PackedWeight], n: int) -> float:
    return sum(cold_time(QUANTIZED_LINEAR, (randn(n, each.k), *each.operands, False, None)) for each in weights)


def op_time(op: Op, weight: PackedWeight, arguments_with: Callable[[PackedWeight], Arguments]) -> float:
    copies = [arguments_with(weight._replace(data=tiles)) for tiles in rotation(weight.data)]
    check_op(op, *copies[0])
    return microseconds(lambda arguments: op(*arguments), copies)


def time_before_norm(weight: PackedWeight, n: int) -> float:
    x, residual, norm = randn(n, weight.k), randn(n, weight.m), randn(weight.m)
    return op_time(LINEAR_BEFORE_NORM, weight, lambda copy: (x, residual, *copy.operands, None, norm, 0.0))


def time_after_norm(weight: PackedWeight, n: int, activation: int) -> float:
    x = randn(n, weight.k) / (_plan.NORM_HEADROOM * weight.k**0.5)
    squares = torch.full((n, weight.k // TILE_ROWS), float(TILE_ROWS), device="cuda")
    around = x, None, 1e-6, 0.0, activation, None
    return op_time(FUSED_LINEAR, weight, lambda copy: (*around, *flattened([Linear(copy)], squares)))


def layer_time(weights: Sequence[PackedWeight], n: int) -> float:
    """As the decoder runs them, with both norms, the gate and both residuals."""
    mixer_in, mixer_out, gate_up, down = weights
    normed = time_after_norm(mixer_in, n, NO_ACTIVATION) + time_after_norm(gate_up, n, SILU)
    return normed + time_before_norm(mixer_out, n) + time_before_norm(down, n)


def main() -> None:
    rows = []
    for name, sizes in MODELS.items():
        for group_size in (128, 32):
            weights = [int4_spec(group_size).random(m, k, torch.bfloat16, "cuda") for m, k in sizes.shapes()]
            read = sum(read_time(weight.data.nbytes) for weight in weights)
            times = [plain_time(weights, n) for n in TOKENS]
            plain = " / ".join(f"{time:.1f}" for time in times)
            fused = " / ".join(f"{layer_time(weights, n):.1f}" for n in TOKENS)
            shares = f"{read / times[0]:.1%}", f"{times[-1] / times[0] - 1:+.1%}"
            rows.append([name, group_size, f"{read:.1f}", plain, *shares, fused])
    header = ["model", "groups", "read", "products", "read / one token", "eight tokens", "with the work around them"]
    table(f"A layer's four products in int4, bf16: microseconds at {' / '.join(map(str, TOKENS))} tokens", header, rows)
