"""Starts vLLM's engine in a process of its own, on faked ROCm, and compares its answers with transformers' in fp32."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support import ROOT
from tools import fake_rocm
from vllm_rocm._runtime import library

DEVICE = "cpu" if library.TARGET == "sim" else "cuda"
CHUNK = 48
NEW_TOKENS = 3 if DEVICE == "cpu" else 16
TIMEOUT = 900
# The simulator runs eagerly. A GPU has vLLM's defaults: compiled, and with graphs.
OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": CHUNK,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.02,
    "enforce_eager": DEVICE == "cpu",
}


class Answer(NamedTuple):
    prompt: list
    tokens: list
    logprobs: list  # Of those tokens.
    cached: int


@dataclass
class Run:
    answers: list
    log: str
    kernels: list  # A set for each worker.
    sampling_kernels: list  # Those after the model's forward pass, which include a drafter's.

    @property
    def reports(self):
        """One for each model in each worker. A drafter's follows its target's."""
        return re.findall("vllm_rocm took over (.*)", self.log)

    @property
    def report(self):
        return self.reports[0]

    def count(self, kind):
        """Of the "draft" tokens, or of the "accepted" ones."""
        return int(re.search(rf"^{kind} tokens: (\d+)", self.log, re.MULTILINE)[1])


def rounds():
    """The prompts are longer than a chunk, so batches mix prefill and decode. The second round hits the cache."""
    rng = random.Random(0)

    def draw(count):
        return [rng.randrange(3, 90) for _ in range(count)]

    prefix = draw(70)
    return [[draw(3), prefix + draw(1), draw(1)], [prefix + draw(5), draw(2)]]


def _environment(folder, arch, variables):
    (folder / "launches").mkdir()
    listing = {fake_rocm.LAUNCHES: str(folder / "launches"), "VLLM_ROCM_PLUGIN": ""}
    return fake_rocm.environment(folder, arch, DEVICE) | listing | variables


def _run(answers, folder):
    kernels = (fake_rocm.launched(folder / "launches", stage) for stage in (fake_rocm.MODEL, fake_rocm.SAMPLING))
    return Run(answers, (folder / "log.txt").read_text(), *kernels)


def generate(model, folder, arch, setting="", prelude="", new_tokens=NEW_TOKENS, **options):
    """Through `LLM`. `setting` is VLLM_ROCM_PLUGIN, and `prelude` is code that runs first, in the engine's process."""
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ROCM_PLUGIN": setting}
    request = json.dumps({"model": str(model), "kernel_config": {"enable_jit_warmup": False}, **OPTIONS, **options})
    script = folder / "script.py"
    script.write_text(f"{prelude}\nif __name__ == '__main__':\n from {__name__} import _generate\n _generate()\n")
    done = subprocess.run(
        [sys.executable, script, request, folder / "answers.json", str(new_tokens)],
        env=_environment(folder, arch, variables),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )
    (folder / "log.txt").write_text(done.stdout)
    assert done.returncode == 0, done.stdout[-6000:]
    answers = [Answer(*answer) for answer in json.loads((folder / "answers.json").read_text())]
    return _run(answers, folder)


def _generate():
    from vllm import LLM, SamplingParams
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # It would import vLLM a second time.
    llm = LLM(**json.loads(sys.argv[1]))
    sampling = SamplingParams(temperature=0, max_tokens=int(sys.argv[3]), logprobs=0, ignore_eos=True, detokenize=False)
    answers = []
    for prompts in rounds():
        for result in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False):
            (output,) = result.outputs
            logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
            answers.append((result.prompt_token_ids, list(output.token_ids), logprobs, result.num_cached_tokens))
    if llm.llm_engine.vllm_config.speculative_config:
        for kind in ("draft", "accepted"):
            counts = (each.value for each in llm.get_metrics() if each.name == f"vllm:spec_decode_num_{kind}_tokens")
            print(f"{kind} tokens:", sum(counts))
    Path(sys.argv[2]).write_text(json.dumps(answers))


def _flags(options):
    for name, value in options.items():
        if value is not False:
            yield f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")


@contextmanager
def _server(model, folder, arch, options):
    """Yields a function that posts to it. It listens on loopback, and no proxy is asked."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        return opener.open(request, timeout=TIMEOUT).read()

    def is_up():
        try:
            call("/health")
        except OSError:
            return False
        return True

    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host=127.0.0.1", f"--port={port}"]
    with (folder / "log.txt").open("w") as log:
        environment = _environment(folder, arch, {})
        server = subprocess.Popen(
            [*command, *_flags(options)], env=environment, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + TIMEOUT
        while not is_up():
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log.txt").read_text()[-6000:]
            time.sleep(0.5)
        yield call
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)  # With its engine and workers.
        server.wait()


def serve(model, folder, arch, **options):
    """Through `vllm serve`, with each round's requests at once."""

    def ask(prompt):
        body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        reply = json.loads(
            call("/v1/completions", body | {"return_token_ids": True, "return_tokens_as_token_ids": True})
        )
        (choice,) = reply["choices"]
        cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return Answer(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"], cached)

    options = OPTIONS | {"enable_prompt_tokens_details": True} | options
    with _server(model, folder, arch, options) as call, ThreadPoolExecutor() as pool:
        answers = [answer for prompts in rounds() for answer in list(pool.map(ask, prompts))]
    return _run(answers, folder)


@torch.no_grad()
def _logprobs(model, answers):
    steps = [
        model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
        for prompt, tokens, *_ in answers
    ]
    return torch.cat(steps).float().log_softmax(-1)


def assert_right(run, reference, dtype, hits_cache=True):
    """The engine may be twice as far from fp32 as transformers is in the same dtype. `reference` ends in that dtype."""
    tokens = torch.tensor([token for answer in run.answers for token in answer.tokens])[:, None]
    got = torch.tensor([logprob for answer in run.answers for logprob in answer.logprobs])
    exact = _logprobs(reference, run.answers)
    noise = (_logprobs(reference.to(dtype), run.answers) - exact).square().mean().sqrt()
    chosen = exact.gather(1, tokens)[:, 0]
    assert (got - chosen).square().mean().sqrt() <= 2 * noise
    assert (exact.amax(1) - chosen).max() <= 6 * noise  # Greedy, but for near ties.
    assert (max(answer.cached for answer in run.answers) > 0) == hits_cache


def assert_same(run, other, reference, dtype):
    """Two runs may part only at a near tie, and agree until then. `reference` ends in `dtype`."""
    exact = _logprobs(reference, run.answers)
    noise = (_logprobs(reference.to(dtype), run.answers) - exact).square().mean().sqrt()
    differences = []
    for answer, expected in zip(run.answers, other.answers, strict=True):
        pairs = zip(answer.tokens, expected.tokens, answer.logprobs, expected.logprobs, strict=True)
        for token, expected_token, logprob, expected_logprob in pairs:
            differences.append(logprob - expected_logprob)
            if token != expected_token:
                assert abs(differences[-1]) <= 6 * noise
                break
    assert torch.tensor(differences).square().mean().sqrt() <= 2 * noise
