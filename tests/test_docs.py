"""Runs what the manual shows: `console` and `python` blocks, a page at a time, in an empty folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from opmatrix.cli.main import COMMANDS
from opmatrix.model.snapshot import load_shipped, shipped_releases

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def run(arguments, folder):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, encoding="utf-8"
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(kind in ("console", "python") for kind, _ in blocks(page))],
    ids=lambda page: page.name,
)
def test_documented_commands_run(page, tmp_path):
    script = ""
    for kind, text in blocks(page):
        if named := re.match(r"# file: (\S+)\n", text):
            (tmp_path / named[1]).write_text(text[named.end() :], encoding="utf-8")
        elif kind == "python":
            script += text
        elif kind == "console":
            for line in re.findall(r"^\$ (.*)", text.replace("\\\n", ""), flags=re.MULTILINE):
                program, *arguments = shlex.split(line, comments=True)
                done = run(arguments if program == "python" else ["-m", program, *arguments], tmp_path)
                assert done.returncode in (0, 1), f"{line}\n{done.stderr}"
    if script:
        done = run(["-c", script], tmp_path)
        assert done.returncode == 0, done.stderr


@pytest.mark.torch_release("2.13.0")
def test_the_readme_shows_real_output(cli):
    (shown,) = [text for kind, text in blocks(PAGES[0]) if kind == "text" and "fast_vmapjvp" in text]
    assert shown in cli("summary", "--top", "125").stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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


def test_every_shipped_wrong_result_is_listed():
    listed = set()
    shipped_part = (ROOT / "docs/wrong-results.md").read_text(encoding="utf-8").partition("## Beyond")[0]
    for line in shipped_part.splitlines():
        if line.startswith("| `"):
            names, transforms, releases = (cell.strip() for cell in line.split("|")[1:4])
            for release in shipped_releases() if releases == "all" else releases.split(", "):
                listed |= {
                    (release, name, each) for name in re.findall("`(.+?)`", names) for each in transforms.split(", ")
                }
    assert listed == {
        (release, name, transform)
        for release in shipped_releases()
        for name, cells in load_shipped(release).measurements.items()
        for transform, cell in cells.items()
        if cell.failure and cell.failure.cause == "wrong_result" and not transform.startswith("fast_")
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_loads_no_torch(command):
    done = run(["-X", "importtime", "-m", "opmatrix", command, "--help"], ROOT)
    assert re.search(rf"Examples?:\n\s+opmatrix {command}\b", done.stdout)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
