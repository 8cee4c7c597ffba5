"""The scripts in examples/ run, on our kernels."""

import re

import pytest
import torch

from tests.checkpoints import write_tokenizer
from tests.models import tiny
from tests.support import ROOT, needs_simulator, run_python

pytestmark = needs_simulator


def output_of(name, *arguments):
    done = run_python((ROOT / "examples" / name).read_text(), *arguments, VLLM_ROCM_SIMULATE="gfx1030")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("name", "ops"), [("experts.py", "select_experts moe"), ("delta_rule.py", "gated_delta_rule")])
def test_an_op_agrees_with_torch(name, ops):
    error, called = re.fullmatch(r"Relative error: (.*)\nOps: (.*)\n", output_of(name)).groups()
    assert float(error) < 0.002
    assert called == ops


def test_a_hybrid_mixture_generates_on_the_fused_decoder(tmp_path):
    tiny("Qwen3Next", torch.bfloat16).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    called = set(output_of("generate.py", tmp_path, 3).rpartition("Ops:")[2].split())
    assert {"fused_linear", "gated_delta_rule", "moe"} <= called
    assert "decode_by_layer" not in called
