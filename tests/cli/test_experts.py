"""The commands, on a mixture of experts."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

import vllm_rocm
from tests.checkpoints import edit_tensors, write_tokenizer
from tests.cli.test_commands import run
from tests.decode.drafts.test_shared_kv import assistant_of
from tests.models import tiny
from tests.support import launching, needs_simulator
from vllm_rocm._cli.app import app
from vllm_rocm._cli.commands import bench, tune
from vllm_rocm._cli.workload import Workload
from vllm_rocm._ops.core.layers import ExpertsLayer
from vllm_rocm._ops.moe.experts import MOE
from vllm_rocm._ops.moe.router import RouteTokens
from vllm_rocm._ops.moe.routing import select_experts
from vllm_rocm._runtime import timing
from vllm_rocm._transformers.checkpoint import loading
from vllm_rocm._weights.spec import int4_spec

LAYER = ExpertsLayer("experts", 8, 2, 64, 32, int4_spec(32), int4_spec(32))


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral", "GptOss"])
def test_quantize_gives_what_accelerate_does_and_rounds_experts_as_they_arrive(tmp_path, monkeypatch, family):
    tiny(family).save_pretrained(tmp_path / "dense")
    from_pretrained = loading._from_pretrained
    stacks = []

    def watched(*arguments):
        model = from_pretrained(*arguments)
        stacks.extend(name for name, parameter in model.named_parameters() if parameter.dim() == 3)
        return model

    monkeypatch.setattr(loading, "_from_pretrained", watched)
    report = run("quantize", tmp_path / "dense", "--out", tmp_path / "out", "--json")
    assert report["layers"] == {"fp8": 1, "int4": 4, "int8": 9}
    assert not stacks
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense").to(device)
    ours = vllm_rocm.load_quantized(tmp_path / "out", device=device)
    torch.testing.assert_close(ours.state_dict(), vllm_rocm.accelerate(stock, int4=True).state_dict(), rtol=0, atol=0)


def verified(folder, *options):
    arguments = "--model", str(folder), "--prompt", "w5 w9 w7", "--max-new-tokens", "8", "--simulate", "gfx1151"
    result = CliRunner().invoke(app, ["generate", "--verify", "--json", *arguments, *options])
    return result, json.loads(result.stdout)["runs"][0]


@pytest.fixture
def near_tie(tmp_path):
    """Experts 0 and 1 of the last layer have one router row, and the others never win."""
    tiny("GptOss", num_local_experts=4, num_experts_per_tok=1).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    name = "model.layers.1.mlp.router"
    rows = load_file(tmp_path / "model.safetensors")[f"{name}.weight"][:1].repeat(4, 1)
    edit_tensors(tmp_path, {f"{name}.weight": rows, f"{name}.bias": torch.tensor([0, 0, -9.0, -9.0]).bfloat16()})
    return tmp_path


def _change_choice(monkeypatch, change):
    """`change` gives the weights and the ids, from the logits and the true ones."""
    launch = RouteTokens.launch

    def changed(*arguments):
        normed, logits, *choice = launch(*arguments)
        return normed, logits, *change(logits, *choice)

    monkeypatch.setattr(RouteTokens, "launch", changed)


@needs_simulator
@pytest.mark.parametrize("options", [(), ("--int4",)], ids=["dense", "int4"])
def test_verify_passes_when_a_rounding_flips_a_tie(near_tie, monkeypatch, options):
    flipped = []
    for nudge in (-1e-4, 1e-4):
        with monkeypatch.context() as patches:
            nudges = torch.tensor([0, nudge, 0, 0])
            _change_choice(patches, lambda logits, *_, nudges=nudges: select_experts(logits + nudges, 1))
            result, report = verified(near_tie, *options)
        assert result.exit_code == 0 and not report["decode_by_layer"]
        flipped.append(report["flipped_experts"]["flipped"])
    assert max(flipped) >= 7 and report["flipped_experts"]["choices"] == 20


@needs_simulator
@pytest.mark.parametrize("cause", ["torch runs them", "some are never called"])
def test_verify_follows_the_choices_of_experts_that_do_not_all_reach_moe(tmp_path, monkeypatch, cause):
    def with_idle_experts(block, config):
        init(block, config)
        block.vision_experts = copy.deepcopy(block.experts)

    sizes = {"num_local_experts": 4, "num_experts_per_tok": 1}
    if cause == "some are never called":
        block = transformers.models.granitemoe.modeling_granitemoe.GraniteMoeMoE
        init = block.__init__
        monkeypatch.setattr(block, "__init__", with_idle_experts)
    model = tiny("GraniteMoe", hidden_act="relu" if cause == "torch runs them" else "silu", **sizes)
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    result, report = verified(tmp_path)
    assert result.exit_code == 0 and report["flipped_experts"]["choices"] == 20


@needs_simulator
@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda w, ids: (w, (ids + 2) % 4), "than near ties explain"), (lambda w, ids: (1.2 * w, ids), "logits' error")],
    ids=["ids", "weights"],
)
def test_verify_fails_when_the_routing_is_wrong(near_tie, monkeypatch, fault, message):
    _change_choice(monkeypatch, lambda logits, *choice: fault(*choice))
    result, _ = verified(near_tie)
    assert result.exit_code == 1 and message in result.stderr


@needs_simulator
def test_verify_refuses_a_context_beyond_an_indexers_budget(tmp_path):
    tiny("Qwen4MoeText", indexer_budget=4).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    result = CliRunner().invoke(app, ["generate", "--model", str(tmp_path), "--verify"])
    assert result.exit_code == 1 and "--verify takes up to 4 tokens" in result.stderr


def test_an_assistant_is_no_model_to_run(tmp_path):
    assistant_of("cpu").save_pretrained(tmp_path)
    result = CliRunner().invoke(app, ["generate", "--model", str(tmp_path)])
    assert result.exit_code == 1 and "only drafts for another model" in result.stderr


@pytest.fixture
def timed_layer(monkeypatch, card):
    """The last candidate is the fastest."""
    for command in (bench, tune):
        monkeypatch.setattr(command, "real_card", lambda _: card)
        monkeypatch.setattr(command.options, "gather", lambda *_, **__: [LAYER])
    monkeypatch.setattr(timing, "copies_for", lambda *_: 2)
    monkeypatch.setattr(timing, "read_limit", lambda copies: float(copies[0].nbytes))
    monkeypatch.setattr(timing, "rotation", lambda tensor: [tensor])
    monkeypatch.setattr(timing, "microseconds", lambda *_: 5.0)
    time = Workload.time

    def favouring_the_last(work, call, *rest):
        *_, last = MOE.candidates(card, *work.arguments).values()
        return time(work, call, *rest) - (getattr(call, "args", None) == (last,))

    monkeypatch.setattr(Workload, "time", favouring_the_last)


def test_the_read_limit_is_of_the_chosen_experts_and_a_timing_goes_through_them_all(timed_layer, one_backend):
    (row,) = run("bench", "-n", 1, "--json")["rows"]
    arguments = MOE.layer_call(LAYER, 1, torch.bfloat16, one_backend.device).arguments
    assert row["read_us"] == MOE.weight_bytes(arguments) / 4 and row["ours_us"] == 5 and row["torch_us"] is None
    assert torch.cat([copy[2] for copy in MOE.rotation(arguments)]).unique().tolist() == list(range(8))


def test_calls_follow_what_tune_saves(timed_layer, one_backend):
    (row,) = run("tune", "-n", 1, "--json")["rows"]
    assert "experts=8 top_k=2" in row["call"] and row["tuned_us"] == 4
    with vllm_rocm.trace() as calls, launching() as launches:
        MOE(*MOE.layer_call(LAYER, 1, torch.bfloat16, one_backend.device).arguments)
    assert calls[0].reason.endswith(f"tuned to {row['plan']}")
    assert all(launch.kernel in part for launch, part in zip(launches, row["plan"].split("; "), strict=False))
