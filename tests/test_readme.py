"""The README's examples run."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from tests.support import ROOT, needs_simulator, run_python
from vllm_rocm._cli.app import app

README = (ROOT / "README.md").read_text()
pytestmark = needs_simulator


def test_the_python_example():
    (example,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    done = run_python(example)
    assert done.stdout.splitlines() == re.findall(r"print\(.*# (.*)", example), done.stderr


@pytest.mark.parametrize("command", re.findall(r"^vllm-rocm ((?:explain|check)[^#\n]*)", README, re.MULTILINE))
def test_the_commands(command):
    assert CliRunner().invoke(app, shlex.split(command)).exit_code == 0


def test_every_link_in_the_docs_leads_to_a_file():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)
