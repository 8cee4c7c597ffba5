"""Gathers the distinct GEMM plans, and gives each a small ragged shape that keeps all of its waves busy."""

import re
from dataclasses import dataclass

from vllm_rocm import _plan

ROWS = (1, 16, 100, 256, 1024, 2048, 4096, 6144, 8192, 16384, 28672, 128256)


@dataclass(frozen=True)
class Split:
    plan: _plan.Plan
    k_waves: int
    teams: int
    tokens: int
    rows: int

    @classmethod
    def of(cls, plan):
        k_waves, teams, _ = map(int, re.findall(r"=(\d+)", plan.detail))
        tokens, rows = map(int, re.findall(r", (\d+)", plan.kernel)[:2])
        return cls(plan, k_waves, teams, tokens, rows)

    @property
    def m(self):
        return self.rows * self.teams + 3

    def k(self, round_length, multiple):
        """Two rounds and a bit for each wave, as far as a test can afford."""
        return min(2 * self.k_waves * self.plan.slices * round_length, 16384 if self.rows < 16 else 4096) + multiple


def distinct(candidate_lists, every_candidate=False):
    """Every default. Of the other candidates, each workgroup shape and each slice count of each kernel."""
    found = {}
    for default, *others in candidate_lists:
        found[default.kernel, default.detail] = default
        for plan in others:
            key = plan.detail if every_candidate or plan.slices == 1 else plan.slices
            found.setdefault((plan.kernel, key), plan)
    return [Split.of(plan) for plan in found.values()]


def demanded(arch, *prefixes):
    return {demand.kernel for demand in _plan.demands(arch) if demand.kernel.startswith(prefixes)}


def assert_launched_as_planned(launches, plan):
    first = launches[0]
    assert (first.kernel, first.threads, first.slices) == (plan.kernel, plan.threads, plan.slices)
    assert first.lds_bytes == plan.lds_bytes
    assert [launch.kernel for launch in launches[1:]] == ["sum_slices"] * (plan.slices > 1)
