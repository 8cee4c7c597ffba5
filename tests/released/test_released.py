"""Programs written against a release keep working, and what they stored keeps opening.

The files in data/ were written by the release that they are named after. Add to them; never rewrite them.
"""

import importlib.metadata
import io
import json
import pickle
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import vllm_rocm
from tests.released import surface
from tests.support import assert_exact, needs_simulator, run_python
from vllm_rocm import Int4Weight
from vllm_rocm._cli import generate

DATA = Path(__file__).with_name("data")
RELEASED = json.loads((DATA / "surface_0.1.0.json").read_text())


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_signatures_only_gain_optional_parameters(name):
    released = RELEASED["signatures"][name]
    current = surface.signatures()[name]
    assert [parameter for parameter in current if parameter in released] == released
    positional = [parameter for parameter in released if "KEYWORD_ONLY" not in parameter]
    assert current[: len(positional)] == positional
    assert all(parameter[-1] is not None for parameter in current if parameter not in released)


def test_schemas():
    raw_ops = {name: schema for name, schema in RELEASED["schemas"].items() if name.startswith("_rocm_C::")}
    assert raw_ops.items() <= surface.schemas().items()


def test_flags():
    # The default length depends on the place, and only a GPU's is longer.
    flags = surface.flags() | {"generate --max-new-tokens": str(generate.SIMULATED_TOKENS)}
    assert "generate --max-new-tokens" in surface.flags()
    assert RELEASED["flags"].items() <= flags.items()


def test_entry_points():
    installed = importlib.metadata.distribution("vllm_rocm").entry_points
    for group, name, target in RELEASED["entry_points"]:
        (entry,) = installed.select(group=group, name=name)
        assert entry.value == target
        assert callable(entry.load())


@needs_simulator
def test_json_fields():
    current = surface.json_fields()
    for document, fields in RELEASED["json_fields"].items():
        assert set(fields) <= set(current[document]), document


@needs_simulator
@pytest.mark.parametrize("arch", RELEASED["trace_names"])
def test_names_in_a_trace(arch):
    """40 tokens no longer reach the BLAS with an int4 weight. Every other call keeps its op."""
    expected = ["int4_gemm" if name == "int4_dequantize" else name for name in RELEASED["trace_names"][arch]]
    assert surface.trace_names(arch) == expected


def test_every_lds_limit_that_was_accepted():
    for arch, smallest_limits in RELEASED["smallest_lds_limits"].items():
        for head, smallest in zip((64, 128, 256), smallest_limits, strict=True):
            for limit in range(smallest, 340_000, 1000):
                assert vllm_rocm.plan_attention(arch, head, torch.bfloat16, lds_limit=limit).lds_bytes <= limit


def test_pickles():
    stored = torch.load(DATA / "pickles_0.1.0.pt", weights_only=False)
    assert type(stored["weight"]) is Int4Weight
    assert_exact(stored["weight"].dequantize(), stored["dequantized"])
    with torch.no_grad(), vllm_rocm.trace() as calls:
        torch.testing.assert_close(stored["model"](stored["x"]), stored["y"])
    assert len(calls) == 2
    assert stored["route"] == vllm_rocm.Route("wvSplitK", "n <= 5")
    assert type(stored["plan"]) is type(vllm_rocm.plan_attention("gfx942", 64, torch.float16))


def test_a_pickled_weight_opens_in_a_fresh_process_and_as_a_safe_global():
    code = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False))"
    done = run_python(code, DATA / "int4_weight_0.1.0.pt")
    assert done.stdout.startswith("Int4Weight(shape=(16, 64), group_size=32"), done.stderr
    with torch.serialization.safe_globals([Int4Weight]):
        assert torch.load(DATA / "int4_weight_0.1.0.pt").shape == (16, 64)


@pytest.mark.parametrize(("module", "name"), RELEASED["names_in_pickled_models"])
def test_the_names_in_a_pickled_transformers_model(module, name):
    assert callable(pickle.Unpickler(io.BytesIO()).find_class(module, name))


def test_an_int4_model_that_save_pretrained_wrote():
    folder = DATA / "int4_model_0.1.0"
    state = vllm_rocm.load_quantized(folder).state_dict()
    torch.testing.assert_close(dict(state), load_file(folder / "model.safetensors"), rtol=0, atol=0)


FOLLOW_TABLE = """
import json, re, sys, torch, vllm_rocm

for card, entries in json.load(open(sys.argv[1]))["cards"].items():
    for key in entries:
        n, m, k, *group = map(int, re.findall(r"=(\\d+)", key))
        x = torch.zeros(n, k, dtype=getattr(torch, key.split()[0]))
        w = x.new_zeros(m, k)
        with vllm_rocm.simulate(card.split(", ")[1]), vllm_rocm.trace() as calls:
            if group:
                vllm_rocm.int4_linear(x, vllm_rocm.Int4Weight.from_float(w, *group))
            else:
                vllm_rocm.linear(x, w)
        print(calls[0].reason)
"""


@needs_simulator
def test_every_entry_of_a_tuning_table_is_followed():
    table = DATA / "tuning_table_1.json"
    plans = [plan for entries in json.loads(table.read_text())["cards"].values() for plan in entries.values()]
    done = run_python(FOLLOW_TABLE, table, VLLM_ROCM_TUNING=str(table))
    assert re.findall(r"tuned to (.*)", done.stdout) == plans, done.stderr
