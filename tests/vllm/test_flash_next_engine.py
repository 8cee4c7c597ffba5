"""vLLM's whole engine on Flash-Next in W4A16, as on V620s."""

import copy

import pytest
import torch

pytest.importorskip("vllm", "0.36.0")  # An older one compiles this model, and the features stand aside.

from tests.support import needs_simulator
from tests.vllm import engine, flash_next

pytestmark = pytest.mark.slow
NEW_TOKENS = 6 if engine.DEVICE == "cpu" else 24
# Each feature that the log must name, with the start of a kernel's name that proves it.
DRAFTER = {"hyper": "hyper_", "sparse": "prepare_sparse", "moe_block": "router_logits", "experts": "int4_"}
TARGET = DRAFTER | {"ngrams": "ngram_gate", "deltanet": "delta_rule_"}
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}, "disable_log_stats": False}


def assert_ours(features, report, workers):
    for feature, start in features.items():
        assert f"{feature} (" in report
        assert all(any(kernel.startswith(start) for kernel in kernels) for kernels in workers), (start, workers)


def check(folder, ranks=1, has_drafts=False, dtype=torch.float16, **options):
    reference = flash_next.write(folder / "model")
    options |= {"tensor_parallel_size": ranks, "dtype": str(dtype).removeprefix("torch."), "new_tokens": NEW_TOKENS}
    run = engine.generate(folder / "model", folder, "gfx1030", **options | (MTP if has_drafts else {}))
    assert "vllm_rocm skips" not in run.log and "Please report it" not in run.log and "leaves calls" not in run.log
    assert len(run.kernels) == ranks
    assert_ours(TARGET, run.report, run.kernels)
    assert all(any(kernel.startswith("score_blocks") for kernel in kernels) for kernels in run.kernels)
    assert run.log.count("weight_device=cpu") == ranks  # The n-gram table is off the card.
    if has_drafts:
        # A GPU's drafter runs in graphs, whose kernels can't be told from the target's.
        assert_ours(DRAFTER, run.reports[-1], run.sampling_kernels if engine.DEVICE == "cpu" else run.kernels)
        assert 0 < run.count("accepted") < run.count("draft")
    engine.assert_right(run, copy.deepcopy(reference), dtype)
    return run, reference


@pytest.mark.parametrize("has_drafts", [False, True], ids=["plain", "mtp"])
@pytest.mark.parametrize("ranks", [1, pytest.param(4, marks=needs_simulator)])
def test_w4a16(tmp_path, ranks, has_drafts):
    run, reference = check(tmp_path, ranks, has_drafts)
    # Dense attention would not have passed.
    reference.model.layers[-1].self_attn.indexer.token_budget = engine.OPTIONS["max_model_len"]
    with pytest.raises(AssertionError):
        engine.assert_right(run, reference, torch.float16)


@pytest.mark.parametrize(
    ("family", "changes"), [("Qwen4Exp", {}), ("Qwen4Moe", {"ple_layer_ids": [], "indexer_head_dim": 256})]
)
def test_the_text_of_a_model_for_images(tmp_path, family, changes):
    reference = flash_next.write(tmp_path / "model", family, **changes)
    flash_next.add_vision_config(tmp_path / "model", family)
    run = engine.generate(tmp_path / "model", tmp_path, "gfx1030", dtype="float16", language_model_only=True)
    assert_ours(DRAFTER, run.report, run.kernels)
    engine.assert_right(run, reference, torch.float16)
