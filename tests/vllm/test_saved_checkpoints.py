"""vLLM reads our weights from a checkpoint that we saved, or raises. It does not check a quantized model for gaps."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("vllm")

from tests import every_family
from tests.support import ROOT
from tests.vllm.saved_weights import HEADS, RAISES, SAME, UNTESTED
from tools import fake_rocm


def verdicts_of(architectures, folder):
    command = [sys.executable, "-m", "tests.vllm.saved_weights", folder, *architectures]
    environment = fake_rocm.environment(folder, "gfx1030", "cpu") | {"VLLM_ROCM_PLUGIN": ""}
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads((folder / "verdicts.json").read_text())


def test_vllm_reads_the_usual_families(tmp_path):
    usual = ["LlamaForCausalLM", "MixtralForCausalLM", "Gemma4ForCausalLM", "Qwen3_5MoeForConditionalGeneration"]
    assert verdicts_of(usual, tmp_path) == {f"{name}, {head}": SAME for name in usual for head in HEADS}


def test_vllm_stops_at_the_experts_of_gpt_oss_that_it_would_skip(tmp_path):
    assert all(verdict.startswith(RAISES) for verdict in verdicts_of(["GptOssForCausalLM"], tmp_path).values())


@pytest.mark.slow
def test_vllm_misreads_no_family(tmp_path):
    verdicts = verdicts_of(every_family.architectures(), tmp_path)
    assert not {name: each for name, each in verdicts.items() if not each.startswith((SAME, RAISES, UNTESTED))}
    assert sum(each == SAME for each in verdicts.values()) > 100
