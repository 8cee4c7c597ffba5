"""The commands take a GGUF file."""

import json

import pytest
from typer.testing import CliRunner

from tests.support import needs_simulator
from tests.transformers.gguf.cases import mixed, source_model
from tests.transformers.gguf.converter import converted, tokenizer_keys
from vllm_rocm._cli.app import app

pytestmark = needs_simulator


def written(tmp_path, case="llama3", types=mixed, keys=None):
    contents = converted(source_model(case, vocab_size=264)).quantized(types)
    contents.keys |= tokenizer_keys() if keys is None else keys
    return str(contents.write(tmp_path / "model-Q4_K_M.gguf"))


def run(*arguments):
    return CliRunner().invoke(app, list(arguments))


@pytest.mark.parametrize("case", ["llama3", "granitemoe", "qwen3_5_text"])
def test_generate(tmp_path, case):
    written(tmp_path, case)
    options = "--prompt", "he", "--max-new-tokens", "3", "--simulate", "gfx1151", "--verify", "--json"
    result = run("generate", "--model", f"{tmp_path}:Q4_K_M", *options)
    assert result.exit_code == 0, result.output
    (report,) = json.loads(result.stdout)["runs"]
    assert report["new_tokens"] == 3 and not report["fallbacks"] and not report["decode_by_layer"]
    assert 0 < report["logit_error"]["ours"] <= 1.5 * report["logit_error"]["stock"]


@pytest.mark.parametrize(
    "command",
    [
        ("generate", "--prompt", "he", "--max-new-tokens", "1", "--simulate", "gfx1151", "--model"),
        ("evaluate", "--tokens", "8"),
    ],
)
def test_a_file_is_named_within_a_folder(tmp_path, command):
    written(tmp_path)
    result = run(*command, str(tmp_path), "--gguf-file", "model-Q4_K_M.gguf")
    assert result.exit_code == 0, result.output
    result = run(*command, str(tmp_path), "--gguf-file", "other.gguf")
    assert result.exit_code == 1 and "other.gguf" in result.stderr


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({}, [], "it has no tokenizer"),
        (None, ["--int4"], "leave out --int4"),
        (tokenizer_keys() | {"tokenizer.chat_template": "{{ ''.__class__.__mro__ }}"}, [], "chat template failed"),
        (tokenizer_keys() | {"llama.\x1b[2J": 1}, [], "its key llama.\\x1b[2J may change"),
    ],
)
def test_generate_refuses_in_one_line(tmp_path, keys, options, message):
    result = run("generate", "--model", written(tmp_path, keys=keys), "--simulate", "gfx1151", *options)
    assert result.exit_code == 1 and message in result.stderr and result.stderr[:-1].isprintable()


@pytest.mark.parametrize("case", ["llama3", "granitemoe", "qwen3_5_moe_text"])
def test_explain_shows_the_files_types(tmp_path, case):
    result = run("explain", "--arch", "gfx1100", "--config", written(tmp_path, case, keys={}), "--json")
    assert result.exit_code == 0, result.output
    assert all(kind in result.stdout for kind in ("q4_k", "q5_k", "q6_k", "iq4_xs", "q5_1"))
    left = json.loads(result.stdout)["coverage"]["left_to_torch"]
    routers = ["a router of this kind is ours only in the fused decoder"] if "moe" in case else []
    assert [part["reason"] for part in left] == routers


def test_explain_gives_the_notice_of_widened_types(tmp_path):
    result = run("explain", "--arch", "gfx1100", "--config", written(tmp_path, types="IQ2_XS"), "--json")
    (notice,) = json.loads(result.stdout)["notices"]
    assert "tensors of IQ2_XS are widened without loss" in notice


def test_explain_takes_another_format_for_the_files_shapes(tmp_path):
    result = run("explain", "--arch", "gfx1100", "--config", written(tmp_path), "--int4", "64", "--json")
    assert result.exit_code == 0 and "int4" in result.stdout and "q4_k" not in result.stdout


def test_quantize_refuses_before_it_writes(tmp_path):
    result = run("quantize", written(tmp_path), "--out", str(tmp_path / "out"))
    assert result.exit_code == 1 and "it is a GGUF model, which runs as it is" in result.stderr
    assert not (tmp_path / "out").exists()
