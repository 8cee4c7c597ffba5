"""`select_tokens`, on small integers. Their scores are exact and often tied, so one wrong product shows."""

import pytest
import torch

from tests.kernels.sparse.choices import assert_lists, expected_lists, new_lists
from tests.support import PRIVATE, each_half, launching, refused, rows_far_apart
from vllm_rocm._ops.sparse.selection import SELECT_TOKENS


class Queries:
    """`runs` has a sequence and some positions for each run of queries. Keys that no query sees are NaN."""

    def __init__(self, backend, runs, budget=32, block_size=4, heads=4, head=128, dtype=torch.bfloat16, page_size=None):
        device = backend.device
        self.budget = budget
        self.sequences = [sequence for sequence, positions in runs for _ in positions]
        self.visible = [position + 1 for _, positions in runs for position in positions]
        count = max(self.sequences) + 1
        blocks = max(self.visible) // block_size + 1
        blocks += -blocks % (page_size or 1)
        self.keys = backend.ints(count, blocks, head, dtype=dtype)
        for sequence in range(count):
            seen = (tokens for own, tokens in zip(self.sequences, self.visible, strict=True) if own == sequence)
            self.keys[sequence, max(seen, default=0) // block_size :] = torch.nan
        keys, table = self.keys, None
        if page_size:
            order = torch.randperm(count * blocks // page_size, device=device)
            keys = self.keys.view(-1, page_size, head)[order]
            table = order.argsort().view(count, -1).int()
        self.arguments = {
            "lists": new_lists(len(self.visible), budget, block_size, device),
            "q": backend.ints(len(self.visible), heads, head, dtype=dtype),
            "keys": keys,
            "page_table": table,
            "sequences": torch.tensor(self.sequences, dtype=torch.int32, device=device),
            "positions": torch.tensor(self.visible, device=device) - 1,
            **{"seq_lens": None, "slot_table": None, "block_size": block_size, "max_tokens": 0},
        }

    def __getitem__(self, name):
        return self.arguments[name]

    def expected(self):
        pairs = zip(self["q"].double(), self.sequences, strict=True)
        scores = ((q @ self.keys[sequence].double().T).relu().sum(0) for q, sequence in pairs)
        return expected_lists(scores, self.visible, self.budget, self["block_size"])

    def check(self, expected=None):
        """Returns the kernels' names."""
        with launching("top_tokens") as self.launches:
            counts = SELECT_TOKENS(*self.arguments.values())
        assert_lists(self["lists"], counts, self.expected() if expected is None else expected)
        return [launch.kernel.partition("<")[0] for launch in self.launches]


@each_half
def test_a_prompt_drafts_and_tokens_in_one_call(backend, guard, guarded_results, dtype):
    runs = [(1, range(1180, 1201)), (0, [700]), (3, [5]), (2, range(33, 38)), (1, range(590, 620))]
    queries = Queries(backend, runs, budget=256, dtype=dtype, page_size=100)
    queries.arguments |= {name: guard(queries[name], pad=8) for name in ("lists", "q", "keys", "page_table")}
    assert queries.check() == ["score_blocks", "top_tokens"]


@pytest.mark.parametrize(("heads", "head", "block_size"), [(1, 8, 1), (3, 72, 3), (64, 256, 16), (16, 136, 2)])
def test_other_heads_and_blocks(backend, guard, heads, head, block_size):
    positions = range(70 * block_size - 2, 70 * block_size + 2)
    queries = Queries(backend, [(0, positions)], 35 * block_size, block_size, heads, head)
    queries.arguments |= {name: guard(queries[name], pad=8) for name in ("q", "keys")}
    queries.check()


def test_a_workgroup_takes_several_turns_with_the_keys(one_backend):
    """Many sequences leave each few splits."""
    runs = [*((sequence, [-1]) for sequence in range(127)), (127, [12000])]
    queries = Queries(one_backend, runs, budget=64, block_size=1, heads=2, head=8)
    queries.check()
    assert queries.launches[0].splits * queries.launches[0].threads < 12000


def test_scores_tied_at_zero_go_to_the_lower_blocks(backend):
    queries = Queries(backend, [(0, [401])])
    queries["q"].abs_()
    queries.keys.abs_().neg_()
    queries.keys[0, 77] = 1
    queries.check()
    assert queries["lists"][0].tolist() == [*range(28), *range(308, 312), 400, 401, -1]


def test_within_the_budget_there_are_no_scores(one_backend):
    queries = Queries(one_backend, [(0, range(35))])
    queries.keys.fill_(torch.nan)
    queries.arguments["max_tokens"] = 35
    assert queries.check() == ["top_tokens"]
    assert queries["lists"][34].tolist() == list(range(35))


def test_a_table_of_slots_replaces_the_positions(backend):
    queries = Queries(backend, [(1, [20, 90]), (0, [-1, 91])])
    table = queries.arguments["slot_table"] = torch.randperm(184, device=backend.device).int().view(2, -1)
    positions = queries.expected()
    queries.check(table.cpu()[queries.sequences].gather(1, positions.clamp(min=0).long()).where(positions >= 0, -1))


@pytest.mark.parametrize("run", [SELECT_TOKENS, SELECT_TOKENS.reference], ids=["kernel", "reference"])
def test_counts_on_the_device_are_clamped_and_a_bad_page_is_zeros(one_backend, guard, run):
    queries = Queries(one_backend, [(0, [119] * 4), (1, [50, 119]), (2, [119])], page_size=10)
    queries["sequences"][:2] = torch.tensor([-1, 3])
    queries["positions"][[2, 3, 5]] = torch.tensor([-(2**40), 2**40, 60], device=one_backend.device)
    queries["page_table"][2, :2] = torch.tensor([-1, len(queries["keys"])])
    queries.keys[2, :20] = 0
    lengths = torch.tensor([2**30, 55, 120], dtype=torch.int32, device=one_backend.device)
    queries.arguments |= {"keys": guard(queries["keys"]), "seq_lens": lengths, "max_tokens": 118}
    queries.visible = [0, 0, 0, 118, 51, 55, 118]
    assert_lists(queries["lists"], run(*queries.arguments.values()), queries.expected())


def test_a_long_prompt_is_scored_in_bounded_memory(one_backend):
    """The table has room for 2^22 blocks, so 64 MiB holds the scores of four queries."""
    queries = Queries(one_backend, [(0, range(90, 100))], page_size=1024)
    queries.arguments["page_table"] = queries["page_table"].repeat(1, 4096)
    assert queries.check() == ["score_blocks", "top_tokens"] * 3


def test_offsets_are_64_bit(one_backend):
    queries = Queries(one_backend, [(1, [99]), (0, [98])])
    for name in ("q", "keys"):
        queries.arguments[name] = rows_far_apart(queries[name].flatten(1)).view(queries[name].shape)
    queries.check()


def test_no_queries_and_no_keys(one_backend):
    queries = Queries(one_backend, [(0, [2])])
    none = {name: queries[name][:0] for name in ("lists", "q", "sequences", "positions")}
    assert SELECT_TOKENS(*(queries.arguments | none).values()).shape == (0,)
    queries.arguments["keys"] = queries["keys"][:, :0]
    queries.check()


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("lists", lambda lists: lists[:, 1:], "lists has rows of 34"),
        ("lists", lambda lists: lists[:1], "lists has shape"),
        ("q", lambda q: q[0], "q has shape"),
        ("q", lambda q: q.int(), "q has dtype"),
        ("keys", lambda keys: keys[..., :64], "keys has shape"),
        ("page_table", lambda table: table[0], "page_table has shape"),
        ("page_table", lambda table: table.float(), "page_table has dtype"),
        ("sequences", lambda sequences: sequences[:1], "sequences has shape"),
        ("positions", lambda positions: positions.float(), "positions has dtype"),
        ("seq_lens", lambda lengths: lengths.repeat(2), "seq_lens has shape"),
        ("slot_table", lambda table: table.repeat(2, 1), "slot_table has shape"),
        ("block_size", lambda _: -4, "block_size is -4"),
        ("max_tokens", lambda _: -1, "max_tokens is -1"),
    ],
)
def test_bad_arguments_are_refused(one_backend, name, spoil, message):
    queries = Queries(one_backend, [(0, [50, 51])], page_size=4)
    table = torch.arange(52, dtype=torch.int32, device=one_backend.device)[None]
    queries.arguments |= {"seq_lens": table[0, -1:] + 1, "slot_table": table}
    for op in (PRIVATE.select_tokens, SELECT_TOKENS):
        with refused(message):
            op(*(queries.arguments | {name: spoil(queries[name])}).values())
    queries.check()
