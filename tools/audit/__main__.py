"""usage: python -m tools.audit [ARCH ...]"""

import importlib.util
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from tools.audit import checks
from tools.audit.code_objects import Kernel, code_objects, kernels_in
from tools.build import BuildError, archs, cmake, toolchain
from tools.build.config import Config


def load_planners(folder: Path) -> Any:
    """The planners that were built with these kernels, whatever is installed."""
    spec = importlib.util.spec_from_file_location("_plan", next(folder.glob("_plan.*.so")))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main(arguments: list[str]) -> int:
    chosen = archs.parse(typed) if (typed := " ".join(arguments).strip()) else list(archs.AUDITED)
    hip = toolchain.find_hip(chosen)
    folder = cmake.build(Config("hip", tuple(chosen), hip), None)
    kernels: dict[str, list[Kernel]] = defaultdict(list)
    for host_object in sorted(folder.glob("kernels/*.o")):
        for name, image in code_objects(host_object):
            kernels[name] += kernels_in(image, hip.compiler)

    planners = load_planners(folder)
    failed = False
    for arch in planners.archs():
        if arch.id not in chosen:
            continue
        demands = planners.demands(arch)
        faults = checks.faults(arch, demands, kernels[arch.id])
        count = len({demand.kernel for demand in demands})
        print(f"{arch.id}: {count} kernels, {f'{len(faults)} faults' if faults else 'clean'}")
        for fault in faults:
            print(f"  {fault}")
        failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except BuildError as error:
        sys.exit(f"audit: {error}")
