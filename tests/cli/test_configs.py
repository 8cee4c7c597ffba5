"""`--config`: the layers of the real model."""

import json

import pytest
import torch
import transformers

from tests.checkpoints import FLOAT_SETTINGS, FP8, GPTQ, MXFP4, compressed
from tests.cli.test_commands import QWEN3, run
from tests.models import tiny
from tests.support import run_python

MAIN = "from vllm_rocm.__main__ import main; main()"
WITHOUT_TRANSFORMERS = f"import sys; sys.modules['transformers'] = None; {MAIN}"


@pytest.fixture
def explain(tmp_path):
    def explained(config, *arguments, code=0):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return run("explain", "--arch", "gfx1151", "--config", tmp_path, *arguments, code=code)

    return explained


def shapes_of(report):
    return {row["layer"]: row["shape"] for row in report["rows"]}


@pytest.mark.parametrize("kind", ["qwen3_next", "deepseek_v3", "gpt_oss", "phi3"])
def test_the_rows_are_the_real_models_layers(explain, kind):
    config = transformers.CONFIG_MAPPING[kind]()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    real = {f"{m.out_features} x {m.in_features}" for m in model.modules() if isinstance(m, torch.nn.Linear)}
    rows = explain(config.to_dict(), "--json")["rows"]
    assert {row["shape"] for row in rows if row["shape"].count(" x ") == 1 and "vLLM" not in row["layer"]} == real


@pytest.mark.parametrize(
    ("kind", "layer", "kernel"),
    [
        ("qwen3_next", "linear_attn", "recurrent_delta_rule"),
        ("qwen3_next", "convolution", "causal_conv"),
        ("deepseek_v3", "attention", "decode_attention<bf16, bf16, 256,"),
        ("deepseek_v3", "latent attention", "decode_attention<bf16, bf16, 576,"),
        ("phi3", "attention", "decode_attention<bf16, bf16, 128,"),
    ],
)
def test_recurrent_layers_and_unusual_heads_have_plans(explain, kind, layer, kernel):
    rows = explain(transformers.CONFIG_MAPPING[kind](num_hidden_layers=4).to_dict(), "--json")["rows"]
    assert next(row["plan"] for row in rows if row["layer"] == layer).startswith(kernel)


def test_it_lists_a_tokens_launches_and_the_table_on_the_host(explain):
    config = tiny("Qwen4ExpText").config.to_dict() | {"ngram_vocab_size_base": 10**9}
    report = explain(config, "--json", "--dtype", "float16")
    assert report["decode_by_layer"] is None and next(iter(report["host_tables"].values()))[0] > 4e9
    assert sum(row["launches"] for row in report["token"] if row["op"] == "hyper_connection") == 2 * 5
    assert report["coverage"]["token_bytes"] < 1e7
    assert all("only in the fused decoder" in left["reason"] for left in report["coverage"]["left_to_torch"])


def test_transposed_experts_an_assistant_and_act_order(explain):
    assert explain(tiny("GptOss").config.to_dict(), "--json")["token"]
    text = tiny("Gemma4Text", hidden_size_per_layer_input=0).config.to_dict() | {"vocab_size_per_layer_input": 0}
    assert "only drafts" in explain({"model_type": "gemma4_assistant", "text_config": text})
    config = tiny("Llama").config.to_dict() | {"quantization_config": GPTQ | {"desc_act": True}}
    assert "act-order" in explain(config, "--json")["notices"][0]


def test_it_says_why_a_model_is_not_fused(explain):
    report = explain(transformers.GemmaConfig(num_hidden_layers=1).to_dict(), "--json")
    assert not report["token"] and "does not know the model type gemma" in report["decode_by_layer"]


def test_the_share_of_a_mixture_of_experts(explain):
    sizes = {"hidden_size": 2048, "head_dim": 128, "num_key_value_heads": 4, "num_hidden_layers": 48}
    config = transformers.Qwen3MoeConfig(**sizes).to_dict()
    experts = 48 * 8 * 3 * 768 * 2048 * 2
    dense = explain(config, "--json")["coverage"]
    assert [left["layers"] for left in dense["left_to_torch"]] == ["mlp.gate"] and dense["share"] > 0.99
    assert experts / dense["token_bytes"] == pytest.approx(0.596, abs=0.001)
    report = explain(config | {"quantization_config": GPTQ | {"group_size": 128}}, "-n", 1, "-n", 2048, "--json")
    assert report["coverage"]["token_bytes"] < 0.35 * dense["token_bytes"]
    few, many = (row for row in report["rows"] if row["op"] == "moe")
    assert few["shape"] == "8 of 128 x 768 x 2048, groups of 128" and few["plan"].startswith("int4_dot_gemm")
    assert many["plan"].startswith("sort_pairs") and "expert_int4_tiled_gemm" in many["plan"]
    assert "select_experts" in {row["op"] for row in report["rows"]}


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "awq", "bits": 4, "group_size": 32, "modules_to_not_convert": ["gate"]},
        GPTQ | {"modules_in_block_to_quantize": [[f"block_sparse_moe.experts.0.w{i}" for i in (1, 2, 3)]]},
        compressed({"targets": [r"re:.*mlp\.experts\.\d+\.(gate|up|down)_proj$"]}),
    ],
    ids=["awq", "gptq", "compressed-tensors"],
)
def test_settings_may_name_mixtrals_experts_as_its_checkpoints_do(explain, settings):
    config = transformers.MixtralConfig(num_hidden_layers=1).to_dict() | {"quantization_config": settings}
    assert shapes_of(explain(config, "--json"))["experts"] == "2 of 8 x 14336 x 4096, groups of 32"


def test_experts_with_one_dense_projection_say_so(explain):
    settings = GPTQ | {"dynamic": {"-:.*down_proj": {}}}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1).to_dict() | {"quantization_config": settings}
    assert shapes_of(explain(config, "--json"))["experts"] == "8 of 128 x 768 x 2048, groups of 32, down dense"


def test_gpt_osss_experts_are_mxfp4_and_its_other_layers_dense(explain):
    config = transformers.GptOssConfig().to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    shapes = shapes_of(explain(config, "--json"))
    assert shapes["experts"] == "4 of 128 x 2880 x 2880, mxfp4" and shapes["o_proj"] == "2880 x 4096"


@pytest.mark.parametrize(
    "settings",
    [GPTQ | {"dynamic": {"-:.*down_proj": {}}}, compressed() | {"ignore": ["lm_head", "re:.*down_proj"]}],
    ids=["gptq", "compressed-tensors"],
)
def test_the_quantization_config_is_followed(explain, settings):
    shapes = shapes_of(explain(QWEN3 | {"tie_word_embeddings": False, "quantization_config": settings}, "--json"))
    assert shapes["qkv_proj (vLLM)"] == "4096 x 1024, groups of 32"
    assert (shapes["down_proj"], shapes["lm_head"]) == ("1024 x 3072", "151936 x 1024")


@pytest.mark.parametrize(
    ("settings", "name", "op"),
    [
        (FP8 | {"modules_to_not_convert": ["down_proj"]}, "fp8-block", "fp8_weight_gemm"),
        (FLOAT_SETTINGS["fp8_tensor"] | {"ignored_layers": ["model.layers.*.mlp.down_proj"]}, "fp8", "fp8_weight_gemm"),
        (MXFP4 | {"ignore": ["lm_head", "re:.*down_proj"]}, "mxfp4", "mxfp4_gemm"),
    ],
    ids=["fp8-block", "fp8", "mxfp4"],
)
def test_a_float_format_is_followed_unless_an_option_names_another(explain, settings, name, op):
    config = QWEN3 | {"tie_word_embeddings": False, "quantization_config": settings}
    report = explain(config, "--json")
    shapes = shapes_of(report)
    assert (shapes["qkv_proj (vLLM)"], report["rows"][0]["op"]) == (f"4096 x 1024, {name}", op)
    assert (shapes["down_proj"], shapes["lm_head"]) == ("1024 x 3072", "151936 x 1024")
    assert report["coverage"]["share"] == 1
    assert shapes_of(explain(config, "--weights", "fp8", "--json"))["down_proj"] == "1024 x 3072, fp8"


def test_a_skipped_module_is_matched_by_whole_steps_of_its_name(explain):
    settings = FP8 | {"modules_to_not_convert": ["model.language_model.layers.0.self_attn", "model.layers.0.mlp.gate"]}
    shapes = shapes_of(explain(QWEN3 | {"num_hidden_layers": 1, "quantization_config": settings}, "--json"))
    assert (shapes["q_proj"], shapes["gate_proj, up_proj"]) == ("2048 x 1024", "3072 x 1024, fp8-block")


def test_an_unsupported_quantization_is_named(explain):
    assert "quant_method is 'hqq', which is unsupported" in explain(
        QWEN3 | {"quantization_config": {"quant_method": "hqq"}}
    )


@pytest.mark.parametrize("options", [[], ["--int4", "128"], ["--weights", "fp8-block"], ["--weights", "mxfp4"]])
def test_the_formulas_agree_with_the_real_model(explain, tmp_path, options):
    real = explain(QWEN3, *options, "--json")
    arguments = "explain", "--arch", "gfx1151", "--config", tmp_path, *options, "--json"
    by_formulas = json.loads(run_python(WITHOUT_TRANSFORMERS, *arguments).stdout)
    assert by_formulas["rows"] == real["rows"]
    assert by_formulas["coverage"]["token_bytes"] == pytest.approx(real["coverage"]["token_bytes"], rel=1e-4)


def test_other_types_need_transformers_and_a_model_type(explain, tmp_path):
    assert shapes_of(explain(QWEN3 | {"model_type": None}, "--json"))["gate_up_proj (vLLM)"] == "6144 x 1024"
    assert "taken to be Llama-style" in explain(QWEN3 | {"model_type": "new"})
    assert "it has num_experts" in explain(QWEN3 | {"model_type": None, "num_experts": 8}, code=2)
    explain(transformers.Qwen3NextConfig().to_dict())
    done = run_python(WITHOUT_TRANSFORMERS, "explain", "--arch", "gfx942", "--config", tmp_path)
    assert done.returncode == 2 and "'qwen3_next' is not Llama-style" in done.stderr


def test_a_hub_name():
    report = run("explain", "--arch", "gfx942", "--config", "HuggingFaceTB/SmolLM2-135M-Instruct", "--json")
    assert shapes_of(report)["attention"] == "9/3 heads of 64"


def test_sizes_have_limits(explain, tmp_path):
    assert "over the limit of 4096" in explain(QWEN3 | {"num_hidden_layers": 10**6}, code=2)
    assert "up to 2^30" in explain(QWEN3 | {"vocab_size": 2**31}, code=2)
    assert len(run("explain", "--arch", "gfx942", "--shape", "9" * 5000 + "x8", code=2)) < 300
    with (tmp_path / "large").open("wb") as file:
        file.truncate(8 << 30)
    assert "over the limit" in run("explain", "--arch", "gfx942", "--config", tmp_path / "large", code=2)
