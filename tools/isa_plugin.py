"""A pytest plugin that installs the emulator before the library loads, and fails a run that executed no instruction."""

import importlib

import pytest

COMPUTE_UNITS = 32  # Enough for the planners to slice work as they do on a card.


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--isa", metavar="ARCH", help="The arch to emulate.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    importlib.import_module("isa_runner").install(early_config.known_args_namespace.isa, COMPUTE_UNITS)


def pytest_sessionfinish(session: pytest.Session) -> None:
    executed = sum(importlib.import_module("isa_runner").totals.values())
    print(f"\n{executed} AMD instructions ran as {session.config.getoption('isa')}")
    if not executed:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
