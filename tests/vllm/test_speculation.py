"""vLLM's engine with drafts, against its own plain decoding and against transformers."""

import copy
import functools

import pytest
import torch

pytest.importorskip("vllm")

import transformers
from safetensors.torch import load_file, save_file

from tests.models import tiny
from tests.support import needs_simulator
from tests.vllm import engine

DRAFTS = 3
NEW_TOKENS = 10 if engine.DEVICE == "cpu" else 40
SIZES = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
# The embedding then outweighs the layers so far that it alone gives the next token about two times in three.
EMBEDDING_SIZE = 1.5
NEXT = "Qwen3Next", "gfx1030"
QWEN3_5 = "Qwen3_5Text", "gfx942"
TWO_RANKS = {"tensor_parallel_size": 2}
slow = pytest.mark.slow


def write_target(folder, family):
    """Its MTP layer passes the embedding on to a copy of the model's attention layer."""
    model = tiny(family, torch.float16, **SIZES, mtp_num_hidden_layers=1, num_nextn_predict_layers=1)
    model.model.embed_tokens.weight.normal_(std=EMBEDDING_SIZE)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    width = model.config.hidden_size
    mtp = {name.replace("model.layers.1.", "mtp.layers.0."): tensors[name] for name in tensors if ".layers.1." in name}
    mtp["mtp.fc.weight"] = EMBEDDING_SIZE * torch.eye(width, 2 * width) + torch.randn(width, 2 * width) / 200
    mtp["mtp.norm.weight"] = tensors["model.norm.weight"]
    mtp |= {f"mtp.pre_fc_norm_{part}.weight": torch.zeros(width) for part in ("embedding", "hidden")}
    tensors |= {name: tensor.half().clone() for name, tensor in mtp.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model


def write_drafter(folder, target):
    """One layer of Llama's between the target's embedding and head."""
    model = tiny("Llama", torch.float16, **SIZES | {"num_hidden_layers": 1, "initializer_range": 0.02})
    model.model.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    model.model.norm.weight.copy_(1 + target.model.norm.weight)
    model.lm_head.weight.copy_(target.lm_head.weight)
    model.save_pretrained(folder)


def write(folder, family):
    """Returns the target in fp32."""
    torch.manual_seed(0)
    write_drafter(folder / "drafter", write_target(folder / "model", family))
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)


def generate(models, folder, arch, method=None, **options):
    settings = {
        "mtp": {},
        "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 2},
        "draft_model": {"model": str(models / "drafter")},
    }
    if method:
        options["speculative_config"] = {"method": method, "num_speculative_tokens": DRAFTS, **settings[method]}
    options |= {"new_tokens": NEW_TOKENS, "dtype": "float16", "disable_log_stats": False}
    return engine.generate(models / "model", folder, arch, **options)


def assert_as_plain(run, plain_run, reference, hits_cache=True):
    assert "vllm_rocm skips" not in run.log and "Please report it" not in run.log and "leaves calls" not in run.log
    assert 0 < run.count("accepted") < run.count("draft")
    engine.assert_same(run, plain_run, copy.deepcopy(reference), torch.float16)
    engine.assert_right(run, copy.deepcopy(reference), torch.float16, hits_cache)
    assert run.report == plain_run.report


def assert_ours(run, family, arch, method):
    """In the target and in the drafter. Each feature comes with the start of a kernel's name that proves it."""
    features = {"linear": ("dot_gemm", "matrix_gemm"), "attention": "decode_attention"}
    if engine.DEVICE == "cpu" and arch == "gfx1030":  # Otherwise Inductor compiles them, or vLLM has a kernel.
        features["norms"] = "norm"
    experts = {"experts": "expert"} if family == "Qwen3Next" else {}
    models = [(run.report, run.kernels, features | experts | {"deltanet": "delta_rule_drafts"})]
    if method != "ngram":
        # A GPU's drafter runs in graphs, whose kernels can't be told from the target's.
        workers = run.sampling_kernels if engine.DEVICE == "cpu" else run.kernels
        models.append((run.reports[-1], workers, features | (experts if method == "mtp" else {})))
    for report, workers, expected in models:
        assert len(run.reports) == len(models) * len(workers)
        for feature, start in expected.items():
            assert f"{feature} (" in report
            assert all(any(kernel.startswith(start) for kernel in kernels) for kernels in workers), (start, workers)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Gives the folder of a family's models, its target in fp32, and its plain decoding on an arch."""

    @functools.cache
    def run(family, arch):
        folder = tmp_path_factory.mktemp(family)
        return folder, write(folder, family), generate(folder, folder, arch)

    return run


@pytest.mark.parametrize(
    ("family", "arch", "method", "options"),
    [
        pytest.param(*NEXT, "mtp", {}, id="mtp"),
        pytest.param(*NEXT, "ngram", {}, id="ngram", marks=slow),
        pytest.param(*NEXT, "draft_model", {}, id="draft_model", marks=slow),
        pytest.param(*NEXT, "mtp", TWO_RANKS, id="mtp on two ranks", marks=[slow, needs_simulator]),
        pytest.param(*QWEN3_5, "draft_model", TWO_RANKS, id="draft_model on two ranks", marks=[slow, needs_simulator]),
        pytest.param(*QWEN3_5, "mtp", {"enable_prefix_caching": False}, id="mtp without a prefix cache", marks=slow),
    ],
)
def test_drafts_change_no_answer(plain, tmp_path, family, arch, method, options):
    models, reference, plain_run = plain(family, arch)
    run = generate(models, tmp_path, arch, method, **options)
    assert len(run.kernels) == options.get("tensor_parallel_size", 1)
    assert_as_plain(run, plain_run, reference, options.get("enable_prefix_caching", True))
    assert_ours(run, family, arch, method)
