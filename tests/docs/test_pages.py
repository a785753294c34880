import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RUNNER = Path(__file__).with_name("page_runner.py")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
steps = runpy.run_path(str(RUNNER))["steps"]


def run_page(page, folder, environment):
    command = [sys.executable, RUNNER, page]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("page", [page for page in PAGES if any(steps(page))], ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, environment):
    if any(re.search(r"^(import|from) torch\b", text, re.MULTILINE) for _, text, _ in steps(page)):
        pytest.importorskip("torch")
    ended = run_page(page, tmp_path, environment)
    assert ended.returncode == 0, ended.stdout[-1500:] + ended.stderr[-3000:]


@pytest.mark.parametrize("block", ["```console\n$ npusim list nothing\n```", "```python\nassert 1 == 2\n```"])
def test_a_broken_example_is_noticed(block, tmp_path, environment):
    (tmp_path / "page.md").write_text(block)
    assert run_page(tmp_path / "page.md", tmp_path, environment).returncode == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme] == []
