"""The snippets and links of the README and the docs work."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.fresh import environment

import shmloader
from shmloader._cli.main import _parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def test_python_snippets_run():
    snippets = [snippet for page in PAGES for snippet in blocks(page, "python")]
    assert len(snippets) >= 6
    program = "\n".join(["import multiprocessing as m; m.set_start_method('fork')", *snippets])
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_command_lines_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("shmloader ")]
    assert {_parser().parse_args(words[1:]).module for words in commands} == {
        "bench",
        "doctor",
        "run",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text())
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


def test_files_that_the_docs_name_exist():
    text = "".join(page.read_text() for page in PAGES)
    named = re.findall(r"`((?:csrc|shmloader|tests|verify)/[\w/.]+)`", text)
    roots = ROOT, Path(shmloader.__file__).parents[1]
    assert named
    assert [path for path in named if not any((root / path).exists() for root in roots)] == []
