"""Renews the output that the pages show, and the README's accuracy and screenshot: python -m tests.docs.refresh"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from npusim.calibration.page import headline_table, with_tables
from tests.docs.page_runner import steps

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"


def with_headlines(readme):
    return with_tables(readme, {"headlines": headline_table((ROOT / "docs" / "accuracy.md").read_text("utf-8"))})


def screenshot(report):
    program = shutil.which("chromium") or sys.exit("The screenshot needs chromium.")
    options = [
        "--headless",
        "--no-sandbox",
        "--hide-scrollbars",
        "--window-size=1280,1420",
        "--virtual-time-budget=9000",
    ]
    subprocess.run([program, *options, f"--screenshot={ROOT / 'docs' / 'report.png'}", report.as_uri()], check=True)


def main():
    README.write_text(with_headlines(README.read_text("utf-8")), "utf-8")
    for page in (README, *(ROOT / "docs").rglob("*.md")):
        if any(kind == "command" and shown for kind, _, shown in steps(page)):
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, Path(__file__).with_name("page_runner.py"), page, "--refresh"]
                subprocess.run(command, cwd=folder, check=True)
                if page == README:
                    screenshot(Path(folder, "report.html"))


if __name__ == "__main__":
    main()
