"""`vllm-rocm generate` on a real model."""

import json

import pytest
import tokenizers
import transformers
from typer.testing import CliRunner

from tests.support import needs_simulator
from tests.transformers.test_checkpoints import edit_config, write_checkpoint
from vllm_rocm._cli.app import app

pytestmark = needs_simulator
LAYERS = 30


def generate(*arguments):
    result = CliRunner().invoke(app, ["generate", "--verify", "--json", *arguments])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["runs"]


def test_smollm2_decodes_through_our_kernels():
    runs = generate("--max-new-tokens", "12")
    assert [run["place"] for run in runs] == ["simulated gfx1030", "simulated gfx942"]
    for run, op in zip(runs, ("skinny_gemm", "wvSplitK"), strict=True):
        assert run["new_tokens"] == 12 and "GPU" in run["text"]
        assert run["decode_calls"][op] == 11 * (7 * LAYERS + 1) and run["decode_calls"]["rms_norm"] == 11 * (
            2 * LAYERS + 1
        )
        assert run["decode_calls"]["paged_flash_attention"] == 11 * LAYERS and "torch" not in run["decode_calls"]
        assert run["logit_error"]["ours"] <= 1.5 * run["logit_error"]["stock"]


def test_smollm2_decodes_in_int4():
    (run,) = generate("--int4", "--max-new-tokens", "4")
    assert run["place"] == "simulated gfx1151" and run["decode_calls"]["wvSplitK_int4_g"] == 3 * 7 * LAYERS
    assert "torch" not in run["decode_calls"]
    assert run["logit_error"]["ours"] <= 1.5 * run["logit_error"]["stock"]


def test_a_quantized_folder(tmp_path):
    write_checkpoint(tmp_path, "awq", shards=2, tie_word_embeddings=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    arguments = "--model", str(tmp_path), "--prompt", "w5 w9 w7", "--max-new-tokens", "5", "--simulate", "gfx1151"
    (run,) = generate(*arguments)
    assert run["decode_calls"]["wvSplitK_int4_g"] == 4 * 14 and "torch" not in run["decode_calls"]
    assert 0 < run["logit_error"]["ours"] <= 1.5 * run["logit_error"]["stock"]

    edit_config(tmp_path, quantization_config={"quant_method": "awq", "bits": 8})
    result = CliRunner().invoke(app, ["generate", *arguments])
    assert result.exit_code == 1 and "bits is 8" in result.output


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [(["--simulate", "gfx1"], 2, "unknown arch 'gfx1'"), (["--model", "."], 1, "can't run .")],
)
def test_bad_arguments(arguments, code, message):
    result = CliRunner().invoke(app, ["generate", *arguments])
    assert result.exit_code == code and message in result.output
