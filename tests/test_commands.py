"""`check`, `explain`, `bench` and `tune`, and the table that `tune` writes."""

import json
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import vllm_rocm
from tests.int4_formats import FORMATS, Quantized
from tests.support import assert_sums, launching, needs_gpu, needs_simulator, product, run_python
from vllm_rocm import _cards, _hip_runtime, _library, _plan, _tuning
from vllm_rocm._cli import bench, install_faults, layers, probes, tune, workload
from vllm_rocm._cli.app import app

F16 = torch.float16
QWEN3 = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == code, (result.output, result.exception)
    return json.loads(result.stdout) if "--json" in arguments else " ".join(result.output.split())


@pytest.fixture
def card(one_backend):
    return _cards.card_of(one_backend.full((1,), 0, F16))


def test_check_runs_every_family():
    report = run("check", "--json")
    assert report["passed"] and {result["family"] for result in report["results"]} == set(probes.FAMILIES)
    assert all(result["launches"] for result in report["results"]) and report["torch"] == torch.__version__


def test_check_fails_on_a_wrong_kernel(monkeypatch):
    right = vllm_rocm.linear
    monkeypatch.setattr(probes, "FAMILIES", {"dense": probes.dense})
    monkeypatch.setattr(vllm_rocm, "linear", lambda x, w: right(x, w) * 1.05)
    assert "WRONG" in run("check", code=1)


@pytest.mark.parametrize(
    ("target", "hip", "cuda", "fault"),
    [
        ("hip", None, None, "is a CPU build"),
        ("hip", None, "13.0", "is a CUDA build"),
        ("sim", "7.0", None, "built as the simulator"),
        ("hip", "7.0", None, "GPU 0 is gfx1100, and vllm_rocm was built for gfx942"),
    ],
)
def test_check_names_install_faults(monkeypatch, target, hip, cuda, fault):
    for owner, changes in [
        (_library, {"TARGET": target, "BUILT_ARCHS": ("gfx942",), "query_device": lambda _: ("gfx1100", 0)}),
        (torch.version, {"hip": hip, "cuda": cuda}),
        (torch.cuda, {"is_available": lambda: True, "device_count": lambda: 1}),
        (_hip_runtime, {"mapped": lambda: ["/a/libamdhip64.so", "/b/libamdhip64.so"]}),
        (probes, {"FAMILIES": {}}),
        (install_faults, {"has_amd_card": bool}),
    ]:
        for name, value in changes.items():
            monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr("vllm_rocm._cli.check.places", lambda *_: [])
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    report = run("check", code=1)
    assert fault in report and "two HIP runtimes" in report and "HSA_OVERRIDE_GFX_VERSION=10.3.0" in report


def test_explain_names_what_runs(one_backend):
    (row,) = run(
        "explain", "--arch", one_backend.arch.id, "--shape", "48 X 512", "-n", 7, "--dtype", "float16", "--json"
    )["rows"]
    with vllm_rocm.trace() as calls, launching() as launches:
        vllm_rocm.linear(one_backend.ints(7, 512, dtype=F16), one_backend.ints(48, 512, dtype=F16))
    assert (row["op"], row["reason"]) == (calls[0].op, calls[0].reason) and row["plan"].startswith(launches[0].kernel)


def test_explain_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": QWEN3}), encoding="utf-8-sig")
    rows = {
        row["layer"]: row
        for row in run("explain", "--arch", "gfx1030", "--config", tmp_path, "--int4", 128, "--json")["rows"]
    }
    assert rows["q_proj"]["shape"] == "2048 x 1024, groups of 128" and rows["q_proj"]["op"] == "wvSplitK_int4_g"
    assert (rows["lm_head"]["op"], rows["q_norm, k_norm"]["shape"]) == ("skinny_gemm", "128")
    assert "decode_attention" in rows["attention"]["plan"]
    assert "BLAS" in run("explain", "--arch", "gfx942", "--config", tmp_path, "-n", 512)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "--arch", "gfx942"], "give --shape"),
        (["explain", "--arch", "[red]", "--shape", "8x8"], "unknown arch '[red]'"),
        (["explain", "--arch", "gfx942", "--shape", "8x0"], "two positive sizes"),
        (["explain", "--arch", "gfx942", "--shape", "8x8", "--int4", 48], "power of two"),
        (["explain", "--arch", "gfx942", "--config", "pyproject.toml"], "pyproject.toml"),
        (["tune", "--shape", "8x8", "-n", 33], "up to 32 tokens"),
        (["bench", "--plot", "nowhere/x.png"], "a folder that exists"),
    ],
)
def test_bad_arguments(arguments, message):
    assert message in run(*arguments, code=2)


@needs_simulator
def test_timing_commands_refuse_the_simulator():
    assert "times a GPU" in run("bench", code=1) and "times a GPU" in run("tune", "--shape", "8x8", code=1)


def test_a_missing_extra_is_named():
    done = run_python("import sys; sys.modules['typer'] = None; from vllm_rocm.__main__ import main; main()")
    assert done.returncode == 1 and "needs typer" in done.stderr and ".[cli]" in done.stderr


def test_the_plot(tmp_path):
    rows = [
        {"shape": "8 x 8", "n": n, "read_us": 1.0, "ours_us": 2.0, "torch_us": 3.0, "vllm_us": None} for n in (1, 4)
    ]
    bench.draw("a $card", rows, tmp_path / "plot.svg")
    assert "4 tokens" in (tmp_path / "plot.svg").read_text()


@needs_gpu
def test_bench_and_tune_on_the_card(tuning_table):
    assert len(run("bench", "--shape", "512x1024", "--int4", 128, "--json")["rows"]) == 2
    (row,) = run("tune", "--shape", "512x1024", "-n", 3, "--json")["rows"]
    assert list(_tuning.read(tuning_table).values()) == [{"bfloat16 n=4 m=512 k=1024": row["plan"]}]


@pytest.fixture
def fake_clock(monkeypatch, card, one_backend):
    """Each candidate really runs. Its time is the next of `times`, and then 10."""
    times = []
    make = workload.Workload
    monkeypatch.setattr(tune, "real_card", lambda _: card)
    monkeypatch.setattr(tune, "Workload", lambda *arguments: make(*arguments, one_backend.device))

    def clock(*_):
        if times and isinstance(times[0], BaseException):
            raise times.pop(0)
        return times.pop(0) if times else 10.0

    monkeypatch.setattr("vllm_rocm._timing.microseconds", clock)
    return times


def test_tune_keeps_the_default_against_a_lucky_timing(fake_clock, card):
    fake_clock += [10.0, 1.0]
    (row,) = run("tune", "--shape", "16x64", "-n", 1, "--json")["rows"]
    assert row["plan"] == repr(_plan.dense_plans("skinny_gemm", card.arch, "bfloat16", 1, 16, 64)[0])


def test_an_interrupt_keeps_what_was_measured(fake_clock, card, tuning_table, monkeypatch):
    save = _tuning.save
    monkeypatch.setattr(_tuning, "save", lambda *arguments: (save(*arguments), fake_clock.append(KeyboardInterrupt())))
    assert "1 entries are saved" in run("tune", "--shape", "16x64", code=130)
    assert list(_tuning.read(tuning_table)[_tuning.card_key(card)]) == ["bfloat16 n=1 m=16 k=64"] and _tuning.is_tuned(
        card
    )


def test_a_failed_write_leaves_the_table_whole(card, tuning_table, monkeypatch, fake_clock):
    _tuning.save(card, {"a": "torch"})
    before = tuning_table.read_bytes()
    monkeypatch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("the disk is full")))
    assert "the disk is full" in run("tune", "--shape", "16x64", code=1)
    assert tuning_table.read_bytes() == before and not list(tuning_table.parent.glob(".tuning*"))


def test_the_dispatcher_follows_the_table(one_backend, card):
    x, quantized = (
        one_backend.ints(3, 2048, dtype=F16, bound=1),
        Quantized.random(40, 2048, 128, F16, one_backend.device),
    )
    w, op = quantized.dense().half(), vllm_rocm.select_kernel(card.arch.id, 3, 40, 2048, F16).op
    vllm_rocm.linear(x, w)
    dense, fused = (
        _plan.dense_plans(op, card.arch, "float16", 3, 40, 2048)[-1],
        _plan.int4_plans(card.arch, "float16", 3, 40, 2048, 128, 16)[-1],
    )
    _tuning.save(
        card,
        {
            "float16 n=4 m=40 k=2048": repr(dense),
            "float16 n=4 m=40 k=2048 int4 group=128": repr(fused),
            "float16 n=1 m=40 k=2048": "torch",
        },
    )
    for plan, call in (
        (dense, lambda: vllm_rocm.linear(x, w)),
        (fused, lambda: vllm_rocm.int4_linear(x, FORMATS["awq"](quantized))),
    ):
        with vllm_rocm.trace() as calls, launching(plan.kernel) as launches:
            assert_sums(call(), product(x, w))
        assert (launches[0].threads, launches[0].slices) == (plan.threads, plan.slices) and "tuned" in calls[0].reason
    with vllm_rocm.trace() as calls:
        vllm_rocm.linear(x[:1], w)
    assert calls[0].op == "torch"


def _table(card, entries, **changes):
    return json.dumps(
        {"format": "vllm_rocm tuning table", "version": 1, "cards": {_tuning.card_key(card): entries}} | changes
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
    _tuning.forget()
    x, w = one_backend.ints(1, 64, dtype=F16), one_backend.ints(16, 64, dtype=F16)
    with pytest.warns(UserWarning, match=message), launching():
        assert_sums(vllm_rocm.linear(x, w), product(x, w))


def test_another_cards_table_is_ignored_and_kept(card, tuning_table):
    other = _cards.Card(card.arch, "another card")
    _tuning.save(card, {"a": "torch"})
    with pytest.warns(UserWarning, match="this card is another card"):
        assert not _tuning.is_tuned(other)
    _tuning.save(other, {"b": "torch"})
    assert len(_tuning.read(tuning_table)) == 2


EVERY_PLAN = sorted(
    {
        repr(p)
        for arch in ("gfx942", "gfx1030")
        for n in (1, 4, 32)
        for plans in (
            _plan.dense_plans("skinny_gemm", _cards.ARCHS[arch], "float16", n, 24, 2048),
            _plan.int4_plans(_cards.ARCHS[arch], "float16", n, 24, 2048, 128, 16),
        )
        for p in plans
    }
)


@settings(max_examples=60)
@given(entry=st.sampled_from(EVERY_PLAN) | st.text(max_size=20), n=st.integers(1, 32))
def test_no_entry_can_select_a_wrong_kernel(one_backend, card, entry, n):
    x, quantized = one_backend.ints(n, 256, dtype=F16, bound=1), Quantized.random(24, 256, 32, F16, one_backend.device)
    _tuning.save(card, {_tuning.call_key("float16", n, 24, 256, group): entry for group in (0, 32)})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for y in (vllm_rocm.linear(x, quantized.dense().half()), vllm_rocm.int4_linear(x, FORMATS["awq"](quantized))):
            assert_sums(y, product(x, quantized.dense()))


def test_the_default_shapes_are_llamas():
    assert (14336, 4096) in {(layer.m, layer.k) for layer in layers.gather(None, None, layers.LLAMA_3_8B).linears}


def test_a_user_without_a_home(monkeypatch, card):
    monkeypatch.setenv("VLLM_ROCM_TUNING", "~no-such-user/table.json")
    assert not _tuning.is_tuned(_cards.Card(card.arch, "a card"))
