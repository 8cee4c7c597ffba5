"""A pytest plugin that installs the emulator before the library loads, and fails a run that executed no instruction."""

import importlib
from typing import Any

import pytest

COMPUTE_UNITS = 32  # Enough for the planners to split work as they do on a card.

_executed_by_workers: list[int] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--isa", metavar="ARCH", help="The arch to emulate.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    importlib.import_module("isa_runner").install(early_config.known_args_namespace.isa, COMPUTE_UNITS)


def pytest_testnodedown(node: Any) -> None:
    _executed_by_workers.append(getattr(node, "workeroutput", {}).get("executed", 0))


def pytest_sessionfinish(session: pytest.Session) -> None:
    executed = sum(importlib.import_module("isa_runner").totals.values()) + sum(_executed_by_workers)
    if (to_controller := getattr(session.config, "workeroutput", None)) is not None:
        to_controller["executed"] = executed
        return
    print(f"\n{executed} AMD instructions ran as {session.config.getoption('isa')}")
    if not executed:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
