"""What every planned kernel must satisfy."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from tools.audit.code_objects import Kernel
from tools.audit.fences import fence_faults
from tools.audit.flow import has_unawaited_lds_load

_TRAPS = ("s_trap", "s_sethalt", "s_sendmsghalt")
_CALLS = ("s_swappc_b64", "s_swap_pc_i64", "s_call_b64", "s_call_i64")


class Arch(Protocol):
    generation: str
    wave: int
    lds_bytes: int


class Demand(Protocol):
    kernel: str
    threads: int
    lds_bytes: int


def faults(arch: Arch, demands: Sequence[Demand], kernels: Iterable[Kernel]) -> list[str]:
    by_name = {kernel.name: kernel for kernel in kernels}
    found = (f"{d.kernel}: {fault}" for d in demands for fault in _faults_of(arch, d, by_name.get(d.kernel)))
    demanded = {demand.kernel for demand in demands}
    unlisted = (name for name, kernel in by_name.items() if name not in demanded and _stores(kernel))
    return [*dict.fromkeys(found), *(f"{name}: is compiled, but no plan can reach it" for name in unlisted)]


def _stores(kernel: Kernel) -> bool:
    """A kernel that an arch does not run is left there as an empty entry point."""
    mnemonics = (instruction.mnemonic for instruction in kernel.instructions)
    return any("_store_" in mnemonic and not mnemonic.startswith(("ds_", "scratch_")) for mnemonic in mnemonics)


def _faults_of(arch: Arch, demand: Demand, kernel: Kernel | None) -> Iterator[str]:
    if kernel is None:
        yield "missing from the code object"
        return
    facts = kernel.metadata
    mnemonics = {instruction.mnemonic for instruction in kernel.instructions}
    if traps := mnemonics.intersection(_TRAPS + _CALLS):
        yield f"has a trap, an assert or a call ({', '.join(sorted(traps))})"
    if not _stores(kernel):
        yield "is a stub that stores nothing"
    if facts[".wavefront_size"] != arch.wave:
        yield f"has a wave size of {facts['.wavefront_size']}, and is planned for {arch.wave}"
    if facts[".max_flat_workgroup_size"] < demand.threads:
        yield f"has a launch bound of {facts['.max_flat_workgroup_size']}, below the planned block of {demand.threads}"
    if (lds := facts[".group_segment_fixed_size"] + demand.lds_bytes) > arch.lds_bytes:
        yield f"needs {lds} bytes of LDS, over the cap of {arch.lds_bytes}"
    if facts[".private_segment_fixed_size"] or facts.get(".uses_dynamic_stack"):
        yield f"uses {facts['.private_segment_fixed_size']} bytes of scratch"
    if has_unawaited_lds_load(kernel):
        yield "lets a load into LDS pass two barriers without a wait"
    yield from fence_faults(arch.generation, kernel)
    if spills := facts[".vgpr_spill_count"] + facts[".sgpr_spill_count"]:
        yield f"spills {spills} registers"
