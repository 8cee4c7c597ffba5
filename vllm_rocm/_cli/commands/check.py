"""`vllm-rocm check`."""

import json
import platform

import torch
import typer

from vllm_rocm import __version__
from vllm_rocm._cli.common import Backend, Json, Rows, Simulate, backends, progress
from vllm_rocm._cli.verify import install_faults, machine
from vllm_rocm._decode.replay.graph_check import are_graphs_wanted, graph_fault
from vllm_rocm._ops import OPS
from vllm_rocm._ops.core import verify
from vllm_rocm._ops.core.definition import Arguments, Op
from vllm_rocm._runtime import library
from vllm_rocm._runtime.dtypes import HALVES, dtype_name


def check(simulate: Simulate = None, as_json: Json = False) -> None:
    """Run every kernel against a reference, and print a report to paste into a bug."""
    faults = list(install_faults.faults())
    can_run = simulate or (not faults and (library.TARGET == "sim" or torch.cuda.is_available()))
    chosen = backends(simulate, ["gfx1030", "gfx942"]) if can_run else []
    samples = {dtype: verify.samples_by_category(OPS, dtype) for dtype in HALVES}
    cases = [
        (backend, category, dtype, samples[dtype][category])
        for backend in chosen
        for category in samples[HALVES[0]]
        for dtype in HALVES
    ]
    results: Rows = [_result(*case) for case in progress(cases, "Checking")]
    facts = {
        "vllm_rocm": f"{__version__}, {library.TARGET} build",
        "built_archs": " ".join(library.BUILT_ARCHS) or "every arch, simulated",
        "compiler": library.GPU_COMPILER or "none for a GPU",
        "card": "; ".join(backend.label for backend in chosen) or "none usable",
        "torch": torch.__version__,
        "rocm": torch.version.hip or "none",
        "system": f"{platform.platform()}, Python {platform.python_version()}",
    }
    passed = bool(results) and not faults and all(result["result"] == "ok" for result in results)
    cautions = list(install_faults.cautions())
    graph_faults = {backend.label: _graph_fault(backend) for backend in chosen}
    # The fused decoder makes the same check, and then does without graphs.
    cautions += (
        f"On {label}, kernels are launched one by one, because {why}." for label, why in graph_faults.items() if why
    )
    facts["graphs"] = _about_graphs(chosen, any(graph_faults.values()))
    if as_json:
        outcome = {"faults": faults, "cautions": cautions, "results": results, "passed": passed}
        typer.echo(json.dumps({**facts, **machine.details(), **outcome}, indent=2))
    else:
        lines = [f"{name:12} {value}" for name, value in facts.items()]
        lines += [
            f"{r['arch']:8} {r['family']:10} {r['dtype']:9} {r['launches']:3} launches  {r['result']}" for r in results
        ]
        lines += [*(f"FAULT: {fault}" for fault in faults), *(f"CAUTION: {caution}" for caution in cautions)]
        typer.echo("\n".join([*lines, "PASSED" if passed else "FAILED"]))
    raise typer.Exit(0 if passed else 1)


def _graph_fault(backend: Backend) -> str | None:
    with backend.entered():
        try:
            return graph_fault(torch.device(backend.device))
        except RuntimeError as error:
            return f"their check failed: {error}"


def _about_graphs(chosen: list[Backend], is_faulty: bool) -> str:
    if is_faulty:
        return "not trusted"
    if not any(backend.device != "cpu" for backend in chosen):
        return "none without a GPU"
    return "replay correctly" if are_graphs_wanted() else "replay correctly, but VLLM_ROCM_GRAPHS is 0"


def _result(
    backend: Backend, category: str, dtype: torch.dtype, samples: list[tuple[Op, Arguments]]
) -> dict[str, object]:
    with backend.entered(), library.launches() as launches:
        fault = verify.fault_of(samples, dtype, backend.device)
    result = fault or ("ok" if launches else "NOT RUN: no kernel was launched")
    return {
        "arch": backend.arch,
        "family": category,
        "dtype": dtype_name(dtype),
        "launches": len(launches),
        "result": result,
    }
