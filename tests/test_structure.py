"""The rules of docs/architecture.md that a script can check."""

import ast
import inspect
import re

import pytest

import vllm_rocm
from tests.released import surface
from tests.support import ROOT, run_python

# A folder may import only itself and those before it.
LAYERS = ["_runtime", "_weights", "_ops", "_decode", "_transformers", "_vllm", "_cli"]


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_run_one_way(folder):
    later = LAYERS[LAYERS.index(folder) + 1 :]
    for path in (ROOT / "vllm_rocm" / folder).glob("*.py"):
        imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        names = [f"{node.module}.{alias.name}" for node in imports for alias in node.names]
        assert not [name for name in names if name.startswith("vllm_rocm.") and name.split(".")[1] in later], path


def test_only_the_platform_layer_knows_vendors_and_archs():
    by_name = re.compile(
        r"VLLM_ROCM_(AMD|NVIDIA)|__gfx|__GFX|amdgcn|Matrix::k|"
        r"\bk(Gcn5|[CR]dna\d|Hopper|Ampere)|arch\.name|[wW]ave == (32|64)"
    )
    sources = [path for path in (ROOT / "csrc/rocm").rglob("*.*") if path.parent.name != "platform"]
    assert sources
    assert not [path for path in sources if by_name.search(path.read_text())]


def test_every_public_function_documents_its_arguments():
    functions = [getattr(vllm_rocm, name) for name in vllm_rocm.__all__]
    functions += [member for kind in surface.WEIGHTS for member in surface.members(kind).values()]
    for function in filter(inspect.isroutine, functions):
        for name in inspect.signature(function).parameters.keys() - {"self"}:
            assert f"    {name}: " in function.__doc__, (function, name)
            assert "Raises:" in function.__doc__, function


def test_importing_the_package_leaves_the_heavy_libraries_alone():
    heavy = {"torch._dynamo", "transformers", "kernels", "safetensors", "vllm", "typer"}
    done = run_python(f"import sys, vllm_rocm; print(*{heavy} & set(sys.modules))")
    assert done.stdout == "\n", done.stderr
