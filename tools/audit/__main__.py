"""usage: python -m tools.audit [ARCH ...]"""

import importlib.util
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from tools.audit import checks, hot_loops, key_tiles
from tools.audit.code_objects import Kernel, kernels_in
from tools.build import BuildError, archs, bundles, cmake, toolchain
from tools.build.config import Config


def load_planners(folder: Path) -> Any:
    """The planners that were built with these kernels, whatever is installed."""
    spec = importlib.util.spec_from_file_location("_plan", next(folder.glob("_plan.*.so")))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def estimates(planners: Any, arch: Any, kernels: dict[str, Kernel]) -> tuple[list[str], list[str]]:
    """The report on the hot loops, and where they miss their bounds."""
    report: list[str] = []
    faults: list[str] = []
    for loop in hot_loops.gemm_loops(planners, arch, kernels):
        share = hot_loops.issue_share(arch, loop)
        report.append(
            f"{loop.kernel}: {loop.alu_per_weight:.2f} ALU a weight, "
            f"{loop.instructions_per_byte:.2f} instructions a byte, {loop.loads_in_flight:.1f} loads in flight, "
            f"{loop.registers} registers, {loop.waves_per_simd} waves a SIMD"
            + (f", {share:.0%} of the issue rate" if share else "")
        )
        faults += hot_loops.gemm_faults(arch, loop)
    families = hot_loops.tiled_findings, hot_loops.attention_findings, key_tiles.tile_findings
    for finding in (finding for findings in families for finding in findings(planners, arch, kernels)):
        (report if finding.meets_bound else faults).append(finding.text)
    return report, faults


def main(arguments: list[str]) -> int:
    chosen = archs.parse(typed) if (typed := " ".join(arguments).strip()) else list(archs.AUDITED)
    hip = toolchain.find_hip(chosen)
    folder = cmake.build(Config("hip", tuple(chosen), hip), None, ["bundles", "_plan"])
    kernels: dict[str, list[Kernel]] = defaultdict(list)
    for bundle in (folder / "bundles.txt").read_text().splitlines():
        for name, image in bundles.code_objects(Path(bundle)).items():
            kernels[name] += kernels_in(image, hip.compiler)

    planners = load_planners(folder)
    failed = False
    for arch in planners.archs():
        if arch.id not in chosen:
            continue
        demands = planners.demands(arch)
        faults = checks.faults(arch, demands, kernels[arch.id])
        report: list[str] = []
        if not faults:
            report, faults = estimates(planners, arch, {kernel.name: kernel for kernel in kernels[arch.id]})
        print(f"{arch.id}: {len(demands)} kernels, {f'{len(faults)} faults' if faults else 'clean'}")
        for line in (*report, *(f"FAULT {fault}" for fault in faults)):
            print(f"  {line}")
        failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except BuildError as error:
        sys.exit(f"audit: {error}")
