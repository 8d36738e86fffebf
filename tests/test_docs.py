"""Runs what the manual shows: `console` and `python` blocks, a page at a time, in an empty folder."""

import re
import subprocess
import sys

import pytest

from opmatrix.cli.main import COMMANDS
from tests.conftest import TORCH_RELEASE
from tests.manual import ROOT, blocks, run_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCUMENTED_RELEASE = "2.13.0"


def has_examples(page):
    return any(language in ("console", "python") for language, _, _ in blocks(page.read_text(encoding="utf-8")))


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch, warm_python):
    monkeypatch.chdir(tmp_path)
    examples = list(run_examples(page.read_text(encoding="utf-8"), warm_python))
    untrue = [example for example in examples if TORCH_RELEASE == DOCUMENTED_RELEASE and not example.is_true()]
    if untrue:
        pytest.fail("\n".join(f"{example.source}\nreally prints\n{example.printed}" for example in untrue), False)


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("```console\n$ opmatrix --version\nopmatrix, version ...\n$ opmatrix --version\n```", [True, True]),
        ("```console\n$ opmatrix \\\n  --version\nopmatrix, version 0.0.0\n```", [False]),
        ("```console\n$ opmatrix --help\nUsage: ...\n...\nCommands:\n...\n```", [True]),
        ("```console\n$ opmatrix --help\nCommands:\n```", [False]),
        ("```python\nx = 1\n```\n```python\nprint(x)\n```\n\n```text\n1\n```", [True, True]),
        ("```python\nprint(1)\n```\n\n```text\n2\n```", [False]),
        ("```python\n# file: a.py\nprint(3)\n```\n```console\n$ python a.py\n4\n```", [False]),
    ],
)
def test_output_that_is_not_true_is_noticed(markdown, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [example.is_true() for example in run_examples(markdown)] == expected


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_mentions_lead_to_files(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = [target.partition("#")[0] for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_pages_that_messages_name_exist():
    sources = [*ROOT.glob("opmatrix/**/*.py"), *ROOT.glob("templates/**/*.*"), ROOT / "exemptions.toml"]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))}
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_loads_no_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "opmatrix", command, "--help"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, encoding="utf-8", check=True)
    assert re.search(rf"Examples?:\n\s+opmatrix {command}\b", done.stdout)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
