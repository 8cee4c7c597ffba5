"""Estimates from the compiled main loops. They say what a kernel asks of a card, not how fast the card is."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tools.audit.code_objects import Instruction, Kernel

# The most vector ALU instructions that a lane may spend on a weight at n = 1.
BUDGETS = {("dense", "float16"): 1.0, ("dense", "bfloat16"): 3.0, ("int4", "float16"): 2.5, ("int4", "bfloat16"): 4.0}
LEAST_LOADS_IN_FLIGHT = 4
MOST_ISSUE_SHARE = 0.8
# As AMD publishes them: compute units, peak clock in Hz, bytes a second. A unit issues 64 lanes a cycle.
CARDS = {"gfx90a": ("MI210", 104, 1.7e9, 1.6384e12), "gfx942": ("MI300X", 304, 2.1e9, 5.3e12)}
INT4_BYTES_A_WEIGHT = 0.5 + 2.5 / 128

_MATRIX = ("v_mfma", "v_wmma")
_PRODUCTS = ("v_dot2", "v_fma_f32", "v_fmac_f32", "v_pk_fma_f32", "v_fma_mix")
_WIDE_LOADS = ("global_load_dwordx4", "global_load_b128")
_LDS_SHUFFLES = ("ds_bpermute", "ds_permute", "ds_swizzle")


@dataclass
class Row:
    kind: str
    dtype: str
    kernel: str
    alu_a_weight: float
    instructions_a_byte: float
    loads_in_flight: float
    registers: int
    waves: int
    lds_shuffles: int


def loops(kernel: Kernel) -> Iterator[list[Instruction]]:
    for last in kernel.instructions:
        if last.target is not None and last.target <= last.address:
            yield [i for i in kernel.instructions if last.target <= i.address <= last.address]


def count(body: Sequence[Instruction], prefixes: str | tuple[str, ...]) -> int:
    """A dual-issue instruction holds two."""
    names = (name for i in body for name in (i.mnemonic, *re.findall(r":: (\S+)", i.operands)))
    return sum(name.replace("v_dual_", "v_").startswith(prefixes) for name in names)


def _most_in_flight(body: Sequence[Instruction]) -> int:
    """Of 16-byte loads, in the steady state. Loads return in order, and a wait names how many may remain."""
    pending: list[bool] = []
    most = 0
    for instruction in [*body, *body]:
        wait = re.search(r"vmcnt\((\d+)\)", instruction.operands)
        if instruction.mnemonic.startswith("global_load"):
            pending.append(instruction.mnemonic in _WIDE_LOADS)
            most = max(most, sum(pending))
        elif wait or instruction.mnemonic == "s_wait_loadcnt":
            del pending[: max(0, len(pending) - int(wait[1] if wait else instruction.operands, 0))]
    return most


def _waves_a_simd(arch: Any, registers: int) -> int:
    in_a_simd = {"gcn5": 256, "cdna2": 512, "cdna3": 512, "cdna4": 512}.get(arch.family, 1024)
    most = {"gcn5": 10, "cdna2": 8, "cdna3": 8, "cdna4": 8}.get(arch.family, 16)
    return min(most, in_a_simd // (8 * math.ceil(registers / 8)))


def gemm_rows(planners: Any, arch: Any, kernels: dict[str, Kernel]) -> Iterator[Row]:
    """The kernels that one token gets, over small and large matrices."""
    for kind, dtype in BUDGETS:
        plans = {}
        for m, k in ((1024, 4096), (4096, 4096), (4096, 14336), (128256, 4096)):
            dense = kind == "dense"
            offered = (
                planners.dense_plans("skinny_gemm", arch, dtype, 1, m, k)
                if dense
                else planners.int4_plans(arch, dtype, 1, m, k, 128, 16)
            )
            plans[offered[0].kernel] = offered[0]
        for name, plan in plans.items():
            body = max(loops(kernels[name]), key=lambda body: (count(body, _WIDE_LOADS), -len(body)))
            weights = plan.weights_a_round / arch.wave
            nbytes = weights * (2 if kind == "dense" else 0.5)
            # Activations come in 16-byte loads too, so the weights' share of those in flight is taken.
            in_flight = _most_in_flight(body) * nbytes / 16 / count(body, _WIDE_LOADS)
            registers = kernels[name].metadata[".vgpr_count"]
            alu = count(body, "v_") - count(body, _MATRIX)
            shuffles = count(kernels[name].instructions, _LDS_SHUFFLES)
            yield Row(
                kind,
                dtype,
                name,
                alu / weights,
                len(body) / nbytes,
                in_flight,
                registers,
                _waves_a_simd(arch, registers),
                shuffles,
            )


def gemm_faults(arch: Any, row: Row) -> Iterator[str]:
    if row.alu_a_weight > BUDGETS[row.kind, row.dtype]:
        yield f"{row.kernel}: spends {row.alu_a_weight:.2f} instructions a weight, over {BUDGETS[row.kind, row.dtype]}"
    if row.loads_in_flight < LEAST_LOADS_IN_FLIGHT:
        yield f"{row.kernel}: has {row.loads_in_flight:.1f} loads of weights in flight, under {LEAST_LOADS_IN_FLIGHT}"
    if row.lds_shuffles:
        yield f"{row.kernel}: reduces through LDS"
    if (share := issue_share(arch, row)) and share > MOST_ISSUE_SHARE:
        yield f"{row.kernel}: needs {share:.0%} of the {CARDS[arch.id][0]}'s issue rate"


def issue_share(arch: Any, row: Row) -> float | None:
    if row.kind != "int4" or arch.id not in CARDS:
        return None
    _, units, clock, bandwidth = CARDS[arch.id]
    return bandwidth / INT4_BYTES_A_WEIGHT * row.alu_a_weight / (units * 64 * clock)


def product_share(kernel: Kernel) -> float:
    """Of the vector instructions in attention's loop over keys, without a matrix unit.

    Its two inner loops go round eight times. Both sides of every branch are counted, which errs low.
    """
    outer = max(loops(kernel), key=lambda body: (count(body, "s_barrier") >= 2, len(body)))
    spans = {
        (body[0].address, body[-1].address)
        for body in loops(kernel)
        if not count(body, "s_barrier") and count(body, _PRODUCTS) > 16
    }
    weighted = [i for i in outer for _ in range(8 if any(a <= i.address <= b for a, b in spans) else 1)]
    return count(weighted, _PRODUCTS) / count(weighted, ("v_", "ds_", "global_"))


def interleaved_share(kernel: Kernel) -> float:
    """Of the softmax's exponentials, those with matrix instructions on both sides and no barrier or branch between."""
    marks = "".join(
        "M"
        if i.mnemonic.startswith(_MATRIX)
        else "e"
        if i.mnemonic.startswith("v_exp")
        else "|"
        if i.target or i.mnemonic == "s_barrier"
        else ""
        for i in kernel.instructions
    )
    block = max(marks.split("|"), key=lambda block: block.count("M") * block.count("e"))
    return block.strip("e").count("e") / block.count("e") if "M" in block and "e" in block else 0.0


def attention_findings(planners: Any, arch: Any, kernels: dict[str, Kernel]) -> Iterator[tuple[str, bool]]:
    """Each with whether it meets its bound."""
    for dtype in ("float16", "bfloat16"):
        name = planners.prefill_kernel(dtype, False, 256, planners.fit_attention(arch, 256, arch.lds_bytes).keys)
        if not arch.has_matrix:
            share = product_share(kernels[name])
            yield f"{name}: {share:.0%} of its vector instructions are dot2 or FMA", share >= 0.5 or arch.wave == 64
        elif arch.wave == 64:
            share = interleaved_share(kernels[name])
            yield f"{name}: {share:.0%} of its exponentials lie between matrix instructions", share >= 0.5
