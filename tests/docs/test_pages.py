import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import tables
from tests.docs.page_runner import steps
from tests.docs.refresh import with_headlines

ROOT = Path(__file__).resolve().parents[2]
RUNNER = Path(__file__).with_name("page_runner.py")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
INDEX = ROOT / "docs" / "README.md"


def run_page(page, folder, environment):
    command = [sys.executable, RUNNER, page]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps(page))], ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, environment):
    if any(re.search(r"^(import|from) torch\b", text, re.MULTILINE) for _, text, _ in steps(page)):
        pytest.importorskip("torch")
    ended = run_page(page, tmp_path, environment)
    assert ended.returncode == 0, ended.stdout[-1500:] + ended.stderr[-3000:]


@pytest.mark.parametrize(
    "block",
    [
        "```console\n$ npusim list nothing\n```",
        "```console\n$ npusim run gemm\n  Latency  1.0 us\n```",
        "```python\nassert 1 == 2\n```",
    ],
)
def test_a_broken_example_is_noticed(block, tmp_path, environment):
    (tmp_path / "page.md").write_text(block)
    assert run_page(tmp_path / "page.md", tmp_path, environment).returncode == 1


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links_in(text, page):
    """(file, anchor) of each link within the project."""
    found = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", text))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for target, anchor in links_in(prose_of(page), page):
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{target}#{anchor}"


def test_the_readmes_accuracy_is_that_of_the_accuracy_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert with_headlines(readme) == readme


def test_the_index_lists_every_page():
    assert set(PAGES) - {target for target, _ in links_in(prose_of(INDEX), INDEX)} == {INDEX}


def test_the_first_hour_is_short():
    section = prose_of(INDEX).split("## Your first hour")[1].split("\n## ")[0]
    pages = {INDEX, *(target for target, _ in links_in(section[section.index("|") :], INDEX))}
    assert {ROOT / "README.md", *(ROOT / "docs" / "walk-throughs").iterdir()} <= pages
    words = [word for page in pages for word in page.read_text(encoding="utf-8").split() if re.search(r"\w", word)]
    assert len(words) < 5000


def test_each_table_of_the_benchmarks_has_one_page():
    assert {name: len(tables.pages_of(name)) for name in tables.TABLES} == dict.fromkeys(tables.TABLES, 1)
