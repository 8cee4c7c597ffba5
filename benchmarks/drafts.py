"""usage: python -m benchmarks.drafts LLAMA_BENCH    Times the passes of `model.generate` that check drafts.

Random weights accept no draft, so each case says how many count as accepted. All of a pass's work is still done.
The files are written to the temporary folder, and take up to 22 GB.
"""

import contextlib
import copy
import itertools
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks import decode_step, llama_cpp, prompts, whole_models
from benchmarks.common import table
from benchmarks.random_gguf import write_random_gguf
from vllm_rocm import trace
from vllm_rocm._decode.drafts.draft_model import DraftVocabulary
from vllm_rocm._decode.drafts.lookup import Lookup
from vllm_rocm._transformers.generate import trials

END = 1 << 20  # An end token costs what it does in use, and this one never comes.
REPEATS = 3
SHORT_REPLY = 49
LONG_REPLY = 289
OF_THREE = (0, 3, 2, 0, 1, 3, 0, 2, 3, 0)  # This gives 2.4 tokens a pass.
OF_SEVEN = (7, 0, 7, 3, 7, 0, 4, 7, 0, 3)

CONSTANT = {"num_assistant_tokens_schedule": "constant"}
PLAIN = {"use_mtp": False}
MTP = CONSTANT | {"num_assistant_tokens": 3}
LOOKUP = PLAIN | {"prompt_lookup_num_tokens": 7}


class Case(NamedTuple):
    name: str
    options: dict[str, Any]
    accepted: Sequence[int]
    width: int = 0  # The tokens of a pass. Without any, the planner chooses.
    context: int = decode_step.PROMPT
    sampling: bool = False
    sequences: int = 1
    finds_matches: bool = True
    has_rare_tokens: bool = False  # Real text is mostly of the commonest tokens, and random text is not.


BY_LOOKUP = [
    Case("7 by lookup", LOOKUP | CONSTANT, OF_SEVEN, 8),
    Case("lookup, never accepted", LOOKUP, (0,)),
    Case("lookup, never found", LOOKUP, (0,), finds_matches=False),
]
BY_MTP = [
    Case("3 by MTP", MTP, OF_THREE, 4),
    Case("3 by MTP, whole head", MTP, OF_THREE, 4, has_rare_tokens=True),
    Case("3 by MTP, sampled", MTP, OF_THREE, 4, sampling=True),
    Case("MTP, never accepted", {}, (0,)),
]
CASES = {
    "Llama-3-8B": [*BY_LOOKUP, Case("7 by lookup, 4 sequences", LOOKUP | CONSTANT, OF_SEVEN, 8, sequences=4)],
    "Qwen3.5-27B": [*BY_MTP, Case("3 by MTP, late", MTP, OF_THREE, 4, prompts.CONTEXT), *BY_LOOKUP],
    "Qwen3.5-35B-A3B": BY_MTP,
}


@contextlib.contextmanager
def staged(case: Case) -> Iterator[None]:
    counts = itertools.cycle(case.accepted)
    kept_tokens = trials.kept_tokens
    match = Lookup._match

    def staged_match(lookup: Lookup, text: str) -> tuple[int, str]:
        match(lookup, text)
        return (4, text[len(text) // 2 :][:7]) if case.finds_matches else (0, "")

    with contextlib.ExitStack() as patches:
        patches.enter_context(
            mock.patch.object(trials, "kept_tokens", lambda *args: kept_tokens(*args).fill_(1 + next(counts)))
        )
        patches.enter_context(mock.patch.object(Lookup, "_match", staged_match))
        if not case.has_rare_tokens:
            patches.enter_context(mock.patch.object(DraftVocabulary, "note", lambda *_: None))
        yield


def reply_times(model: Any, case: Case, options: dict[str, Any]) -> list[tuple[float, int]]:
    """The milliseconds and the passes of a call of one token, a short reply and a long one."""
    ids = decode_step.prompts(model, case.sequences, case.context)
    options = options | (decode_step.SAMPLING if case.sampling else {})
    is_late = case.context > decode_step.PROMPT
    # A long prompt's time would drown the reply's, so it is run once.
    options |= {"eos_token_id": END, "pad_token_id": 0}
    first = {"max_new_tokens": 4, "return_dict_in_generate": True}
    cache = None
    if is_late:
        output = model.generate(ids, **first, **options)
        ids, cache = output.sequences, output.cache

    def call(tokens: int) -> tuple[float, int]:
        given = {"cache": copy.deepcopy(cache)} if is_late else {}
        with staged(case), trace() as calls:
            time = prompts.wall_ms(lambda: model.generate(ids, max_new_tokens=tokens, **options, **given))
        if reasons := [call.reason for call in calls if call.op in ("decode_by_layer", "drafts_off")]:
            raise SystemExit(f"{case.name}: {reasons[0]}")
        return time, tokens - 1 - sum(call.op == trials.ACCEPTED for call in calls)

    call(SHORT_REPLY)
    return [statistics.median_low(call(tokens) for _ in range(REPEATS)) for tokens in (1, SHORT_REPLY, LONG_REPLY)]


def pass_ms(times: list[tuple[float, int]]) -> float:
    _, (short, short_passes), (long, long_passes) = times
    return (long - short) / (long_passes - short_passes)


def rows_of(
    model: Any, name: str, cases: Sequence[Case], theirs: dict[tuple[int, int], float]
) -> Iterator[list[object]]:
    plains: dict[object, list[tuple[float, int]]] = {}
    for case in cases:
        key = case.context, case.sampling, case.sequences
        if key not in plains:
            plains[key] = reply_times(model, case, PLAIN)
        plain, drafted = plains[key], reply_times(model, case, case.options)
        # What drafting adds to the prompt counts against it.
        reply = (drafted[-1][0] - plain[0][0]) / (plain[-1][0] - plain[0][0])
        peer = theirs.get((case.context, case.width), "") if case.sequences == 1 else ""
        ratio = pass_ms(drafted) / pass_ms(plain)
        per_pass = (LONG_REPLY - 1) / drafted[-1][1]
        yield [name, case.name, pass_ms(plain), pass_ms(drafted), ratio, per_pass, reply, peer]


def their_passes(llama_bench: str, file: Path, cases: Sequence[Case]) -> dict[tuple[int, int], float]:
    """By the context and the width. llama-bench gives only the last token its logits, and drafts nothing."""
    widths = ",".join({str(case.width) for case in cases if case.width})
    depths = ",".join({str(case.context) for case in cases})
    times = llama_cpp.fastest(llama_bench, file, "-p", widths, "-n", "0", "-d", depths, "-ub", "2048")
    return {(depth, width): time for (depth, width, _), time in times.items()}


def main(llama_bench: str) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    rows: list[list[object]] = []
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.gguf"
        for name, cases in CASES.items():
            write_random_gguf(file, whole_models.config_of(name, whole_models.MODELS[name]), mtp="3.5" in name)
            theirs = their_passes(llama_bench, file, cases)
            rows += rows_of(llama_cpp.loaded(file), name, cases, theirs)
            torch.cuda.empty_cache()
    header = ["shape", "drafts", "a plain token", "a pass", "over that", "tokens a pass", "a reply's time", "llama.cpp"]
    table(f"Q4_K_M: milliseconds, and the time of {LONG_REPLY} tokens over that without drafts", header, rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
