"""The table that `vllm-rocm tune` writes and the dispatcher follows."""

import json
import os
import warnings

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import vllm_rocm
from tests.int4_formats import FORMATS, Quantized
from tests.kernels.gemm.plans import assert_launched_as_planned, plan_name, plans_of
from tests.support import assert_sums, launching, product, run_python
from vllm_rocm._runtime import cards, tuning

F16 = torch.float16


def test_the_dispatcher_follows_the_table(one_backend, card):
    x = one_backend.ints(3, 2048, dtype=F16, bound=1)
    quantized = Quantized.random(40, 2048, 128, F16, one_backend.device)
    w = quantized.dense().half()
    op = vllm_rocm.select_kernel(card.arch.id, 3, 40, 2048, F16).op
    vllm_rocm.linear(x, w)
    dense = plans_of(op, card.arch, "float16", 3, 40, 2048)[-1]
    fused = plans_of("int4_gemm", card.arch, "float16", 3, 40, 2048, group_size=128)[-1]
    tuning.save(
        card,
        {
            "float16 n=4 m=40 k=2048": plan_name(dense),
            "float16 n=4 m=40 k=2048 int4 group=128": plan_name(fused),
            "float16 n=1 m=40 k=2048": "torch",
        },
    )
    for plan, call in (
        (dense, lambda: vllm_rocm.linear(x, w)),
        (fused, lambda: vllm_rocm.int4_linear(x, FORMATS["awq"](quantized))),
    ):
        with vllm_rocm.trace() as calls, launching() as launches:
            assert_sums(call(), product(x, w))
        assert_launched_as_planned(launches, plan)
        assert "tuned" in calls[0].reason
    with vllm_rocm.trace() as calls:
        vllm_rocm.linear(x[:1], w)
    assert calls[0].op == "torch"


def _table(card, entries, **changes):
    return json.dumps(
        {"format": "vllm_rocm tuning table", "version": 1, "cards": {tuning.card_key(card): entries}} | changes
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda card: _table(card, {})[:-9], "not valid JSON"),
        (lambda card: "[" * 100_000, "not valid JSON"),
        (lambda card: "{}", "not a tuning table"),
        (lambda card: _table(card, {}, version=2), "its version is 2"),
        (lambda card: _table(card, {"a": 1}), "do not each map"),
        (lambda card: _table(card, {}) + " " * 2**20, "over the limit of 1048576 bytes"),
        (lambda card: _table(card, {"float16 n=1 m=16 k=64": "rm -rf"}), "is not a plan"),
    ],
)
def test_a_damaged_table_gives_a_warning_and_the_defaults(one_backend, card, tuning_table, make, message):
    tuning_table.write_text(make(card))
    tuning.reload()
    x = one_backend.ints(1, 64, dtype=F16)
    w = one_backend.ints(16, 64, dtype=F16)
    with pytest.warns(UserWarning, match=message), launching():
        assert_sums(vllm_rocm.linear(x, w), product(x, w))


def test_another_cards_table_is_ignored_and_kept(card, tuning_table):
    other = cards.Card(card.arch, "another card")
    tuning.save(card, {"a": "torch"})
    with pytest.warns(UserWarning, match="this card is another card"):
        assert not tuning.is_tuned(other)
    tuning.save(other, {"b": "torch"})
    assert len(tuning.read(tuning_table)) == 2


M = 24
K = 2048
GROUP = 32


def follow_entry(backend, card, entry, n):
    """Gives a dense call and an int4 one this entry. Returns how many of the two followed it."""
    key = tuning.call_key(F16, n, M, K)
    tuning.save(card, {key: entry, f"{key} int4 group={GROUP}": entry})
    x = backend.ints(n, K, dtype=F16, bound=1)
    quantized = Quantized.random(M, K, GROUP, F16, backend.device)
    followed = 0
    for linear, weight in (
        (vllm_rocm.linear, quantized.dense().half()),
        (vllm_rocm.int4_linear, FORMATS["awq"](quantized)),
    ):
        with vllm_rocm.trace() as calls, launching() as launches:
            assert_sums(linear(x, weight), product(x, quantized.dense()))
        if "tuned to" in calls[0].reason:
            assert entry.startswith(launches[0].kernel)
            followed += 1
    return followed


@pytest.mark.parametrize("n", [1, 3, 17])
def test_no_entry_can_select_a_wrong_kernel(one_backend, card, n):
    """Each kernel's widest plan for this shape, from other archs, token counts, formats and group sizes too."""
    archs = card.arch, cards.ARCHS["gfx1030"], cards.ARCHS["gfx1201"]
    weights = [("skinny_gemm", 0), *(("int4_gemm", size) for size in (8, 16, GROUP, 128))]
    entries = {
        plan.launches[0].kernel: plan_name(plan)
        for arch in archs
        for tokens in (1, 2, 4, 8, 16, 32)
        for op, size in weights
        for plan in plans_of(op, arch, F16, tokens, M, K, group_size=size)
    }
    followed = [follow_entry(one_backend, card, entry, n) for entry in entries.values()]
    assert set(followed) == {0, 1}


@settings(max_examples=30)
@given(
    entry=st.text(max_size=20)
    | st.from_regex(r"dot_gemm<f16, 1, 2, 2> k_waves=-?[0-9]{1,12} teams=[0-9]{1,4} slices=[0-9]{1,4}", fullmatch=True)
)
@example(entry="\ud800")
@example(entry="dot_gemm<f16, 1, 2, 2> k_waves=8192 teams=8192 slices=8192")
def test_no_text_in_an_entry_can_break_a_call(one_backend, card, entry):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert follow_entry(one_backend, card, entry, 1) <= 1


def test_llmm1s_entry_is_no_fault(one_backend, card):
    tuning.save(card, {"float16 n=1 m=8 k=64": "LLGemm1_kernel<f16, 4> rows_per_block=4"})
    x = one_backend.ints(1, 64, dtype=F16)
    w = one_backend.ints(8, 64, dtype=F16)
    with warnings.catch_warnings(), launching("LLGemm1_kernel<f16, 4>"):
        warnings.simplefilter("error")
        assert_sums(vllm_rocm.linear(x, w), product(x, w))
        assert_sums(vllm_rocm.linear(x, w, w[:, 0]), product(x, w, w[:, 0]))


@pytest.mark.parametrize("kind", ["fifo", "device"])
def test_a_file_that_never_ends_gives_a_warning_and_the_defaults_at_once(one_backend, tmp_path, kind):
    os.mkfifo(tmp_path / "fifo")
    code = f"""
import contextlib, signal, torch, vllm_rocm
x = torch.ones(1, 64, dtype=torch.float16, device={one_backend.device!r})
signal.alarm(60)
with contextlib.nullcontext() if x.is_cuda else vllm_rocm.simulate({one_backend.arch.id!r}):
    print(vllm_rocm.linear(x, x).item())
"""
    done = run_python(code, VLLM_ROCM_TUNING=str(tmp_path / "fifo") if kind == "fifo" else "/dev/zero")
    assert done.stdout == "64.0\n"
    assert "it is not a regular file" in done.stderr


def test_a_user_without_a_home(monkeypatch, card):
    monkeypatch.setenv("VLLM_ROCM_TUNING", "~no-such-user/table.json")
    assert not tuning.is_tuned(cards.Card(card.arch, "a card"))
