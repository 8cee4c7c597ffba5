"""What one unmasked tile of keys costs a wave of prefill at head size 256, beside its matrix instructions."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tools.audit import flow
from tools.audit.code_objects import Instruction, Kernel
from tools.audit.hot_loops import MATRIX, WIDE_LOADS, Finding, count

HEAD = 256

# Where loads go into LDS and reads of it transpose, the softmax is most of what is left.
MAX_VECTOR_INSTRUCTIONS = {"gfx950": 138}
# Moves between CDNA's two register files are bounded apart, because ROCm's compilers keep the scores in the second and
# clang 22 does not. Moving the whole output would take 122.
MAX_MOVES = 48

_TILE_LOADS = (*WIDE_LOADS, flow.LDS_LOADS, "global_load_tr_b128")


class TileCost(NamedTuple):
    """For each million FLOPs of the matrix instructions."""

    vector_instructions: float
    lds_kib: float
    moves: float  # Those of the vector instructions that go between register files.


def _lds_bytes(instruction: Instruction) -> int:
    """That one lane reads or writes."""
    if instruction.mnemonic.startswith(flow.LDS_LOADS):
        return 16
    found = re.match(r"ds_(?:read|write|load|store)(2|_2addr)?(?:st64|_stride64)?_b(\d+)", instruction.mnemonic)
    return int(found[2]) // 8 * (2 if found[1] else 1) if found else 0


def tile_cost(kernel: Kernel, wave: int, wave_rows: int, keys: int, threads: int) -> TileCost:
    """The cheapest way round the loop that makes every product and copies both tiles has no mask and no rescaling."""
    following = flow.successors(kernel)
    products = (at for at, instruction in enumerate(kernel.instructions) if instruction.mnemonic.startswith(MATRIX))
    start = next(at for at in products if at in flow.reachable(following, at))
    copies = 2 * keys * 2 * HEAD // (16 * threads)
    passes = (body for body in flow.cycles(kernel, start) if count(body, _TILE_LOADS) == copies)
    body = min(passes, key=lambda body: (-count(body, MATRIX), count(body, "v_")))
    megaflops = 4 * wave_rows * keys * HEAD / 1e6
    vector_instructions = count(body, "v_") - count(body, MATRIX)
    lds_kib = wave * sum(map(_lds_bytes, body)) / 1024
    return TileCost(*(total / megaflops for total in (vector_instructions, lds_kib, count(body, "v_accvgpr"))))


def tile_findings(planners: Any, arch: Any, kernels: dict[str, Kernel]) -> Iterator[Finding]:
    if not arch.has_matrix:
        return
    tile = planners.fit_prefill(arch, HEAD, arch.lds_bytes)
    name = planners.prefill_kernel("bfloat16", "bfloat16", HEAD, tile.keys)
    cost = tile_cost(kernels[name], arch.wave, tile.rows // tile.waves, tile.keys, tile.waves * arch.wave)
    text = (
        f"{name}: {cost.vector_instructions:.0f} vector instructions, of which {cost.moves:.0f} are moves between "
        f"register files, and {cost.lds_kib:.1f} KiB of LDS traffic an MFLOP"
    )
    others = cost.vector_instructions - cost.moves
    yield Finding(text, others <= MAX_VECTOR_INSTRUCTIONS.get(arch.id, others) and cost.moves <= MAX_MOVES)
