"""Finds the fences around each count of workgroups. The emulator has no caches, so it can't miss them."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tools.audit.code_objects import Kernel
from tools.audit.flow import successors

_STORE = re.compile(r"(global|flat|buffer)_store")
_LOAD = re.compile(r"(global|flat|buffer)_load")
_COUNT = re.compile(r"(global|flat|buffer)_atomic")
_BARRIER = r"s_barrier(_wait .*| )$"

_VMCNT = r"s_waitcnt .*vmcnt\(0\)"
_VSCNT = r"s_waitcnt_vscnt null, 0x0$"
_STORECNT = r"s_wait_storecnt(_dscnt 0x(0|[0-9a-f]{1,2})| 0x0)$"
_LOADCNT = r"s_wait_loadcnt(_dscnt 0x(0|[0-9a-f]{1,2})| 0x0)$"
_DEVICE = r" scope:SCOPE_(DEV|SYS)"


class Fences(NamedTuple):
    """Patterns of the instructions that LLVM's memory model for a generation prescribes, in their order."""

    stores_done: str
    write_back: Sequence[str]  # Where the device has more than one L2.
    acquire: Sequence[str]


_ONE_L2 = Fences(_VMCNT, (), (_VMCNT, "buffer_wbinvl1"))
_L2_FOR_EACH_DIE = Fences(_VMCNT, ("buffer_wbl2 .*sc1", _VMCNT), (_VMCNT, "buffer_inv .*sc1"))
_RDNA = Fences(_VSCNT, (), (_VMCNT, "buffer_gl1_inv", "buffer_gl0_inv"))
FENCES = {
    "gcn5": _ONE_L2,
    "cdna2": _ONE_L2,
    "cdna3": _L2_FOR_EACH_DIE,
    "cdna4": _L2_FOR_EACH_DIE,
    "cdna5": Fences(_STORECNT, (f"global_wb{_DEVICE}", _STORECNT), (_LOADCNT, f"global_inv{_DEVICE}")),
    "rdna2": _RDNA,
    "rdna3": _RDNA,
    "rdna4": Fences(_STORECNT, (), (_LOADCNT, f"global_inv{_DEVICE}")),
}


def fence_faults(generation: str, kernel: Kernel) -> Iterator[str]:
    texts = [f"{instruction.mnemonic} {instruction.operands}" for instruction in kernel.instructions]
    counts = {at for at, text in enumerate(texts) if _COUNT.match(text)}
    if not counts:
        return
    fences = FENCES[generation]
    following = successors(kernel)
    # The compiler drops the barriers of a kernel that can only have one wave.
    barrier = [_BARRIER] if kernel.metadata[".max_flat_workgroup_size"] > kernel.metadata[".wavefront_size"] else []

    def progress(starts: Sequence[int], steps: Sequence[str], stop: re.Pattern[str]) -> set[tuple[int, int]]:
        """Each instruction that a path from `starts` reaches, with how many of the steps the path has taken by then."""
        waiting = [(to, 0) for at in starts for to in following[at]]
        seen = set(waiting)
        while waiting:
            at, taken = waiting.pop()
            if not stop.match(texts[at]):
                taken += taken < len(steps) and bool(re.match(steps[taken], texts[at]))
                waiting += (new := {(to, taken) for to in following[at]} - seen)
                seen |= new
        return seen

    def always_precede_counts(steps: Sequence[str]) -> bool:
        stores = [at for at, text in enumerate(texts) if _STORE.match(text)]
        return all(taken == len(steps) for at, taken in progress(stores, steps, _COUNT) if at in counts)

    if not always_precede_counts(barrier):
        yield "counts with no barrier after its stores"
    elif not always_precede_counts([fences.stores_done, *barrier, *fences.write_back]):
        yield "counts with no release of its stores"

    # Only the last workgroup acquires, so one path is enough.
    steps = [*fences.acquire, *barrier]
    if not all(any(taken == len(steps) for _, taken in progress([at], steps, _LOAD)) for at in counts):
        yield "counts with no acquire before its loads"
