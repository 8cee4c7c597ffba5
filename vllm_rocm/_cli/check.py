"""`vllm-rocm check`."""

import importlib.metadata
import json
import platform

import torch
import typer

from vllm_rocm import _library, trace
from vllm_rocm._cli import install_faults, probes
from vllm_rocm._cli.common import Json, Place, Rows, Simulate, places, progress
from vllm_rocm._eligibility import HALVES, dtype_name
from vllm_rocm._tracing import TORCH


def check(simulate: Simulate = None, as_json: Json = False) -> None:
    """Run every kernel family against a reference, and print a report to paste into a bug."""
    faults = list(install_faults.faults())
    can_run = _library.TARGET == "sim" or (torch.cuda.is_available() and not faults) or simulate
    chosen = places(simulate, ["gfx1030", "gfx942"]) if can_run else []
    cases = [(place, name, dtype) for place in chosen for name in probes.FAMILIES for dtype in HALVES]
    results: Rows = [_result(*case) for case in progress(cases, "Checking")]
    facts = {
        "vllm_rocm": f"{_version()}, {_library.TARGET} build",
        "built_archs": " ".join(_library.BUILT_ARCHS) or "every arch, simulated",
        "card": "; ".join(place.label for place in chosen) or "none usable",
        "torch": torch.__version__,
        "rocm": torch.version.hip or "none",
        "system": f"{platform.platform()}, Python {platform.python_version()}",
    }
    passed = bool(results) and not faults and all(result["result"] == "ok" for result in results)
    cautions = list(install_faults.cautions())
    if as_json:
        typer.echo(
            json.dumps(
                {**facts, "faults": faults, "cautions": cautions, "results": results, "passed": passed}, indent=2
            )
        )
    else:
        lines = [f"{name:12} {value}" for name, value in facts.items()]
        lines += [
            f"{r['arch']:8} {r['family']:10} {r['dtype']:9} {r['launches']:3} launches  {r['result']}" for r in results
        ]
        lines += [*(f"FAULT: {fault}" for fault in faults), *(f"CAUTION: {caution}" for caution in cautions)]
        typer.echo("\n".join([*lines, "PASSED" if passed else "FAILED"]))
    raise typer.Exit(0 if passed else 1)


def _version() -> str:
    try:
        return importlib.metadata.version("vllm_rocm")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _result(place: Place, family: str, dtype: torch.dtype) -> dict[str, object]:
    torch.manual_seed(0)
    with place.entered(), trace() as calls, _library.launches() as launches:
        try:
            pairs = probes.FAMILIES[family](probes.Maker(place.device, dtype))
            errors = [((got.cpu().float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max() for got, exact in pairs]
            worst = float(torch.stack(errors).max())
            result = "ok" if worst <= 2 * torch.finfo(dtype).eps else f"WRONG: a row's relative error is {worst:.1e}"
        except RuntimeError as error:
            result = f"ERROR: {error}"
    skipped = [call.reason for call in calls if call.op == TORCH and not call.reason.startswith("tuned")]
    if result == "ok" and (skipped or not launches):
        result = f"NOT RUN: {skipped[0] if skipped else 'no kernel was launched'}"
    return {
        "arch": place.arch,
        "family": family,
        "dtype": dtype_name(dtype),
        "launches": len(launches),
        "result": result,
    }
