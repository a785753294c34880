"""Renews the output that the pages show, and the README's accuracy and screenshot: python -m tests.docs.refresh"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from npusim.calibration.page import place_of, with_tables
from tests.docs.page_runner import steps

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
HEADLINES = {
    "Image classifiers on the 310P3": ("set aside", "whole models (310P3)"),
    "Single matmuls, mostly on the 910B": ("set aside", "matmul"),
    "Single attention kernels": ("set aside", "attention"),
    "Single changes of layout": ("set aside", "layout"),
    "Collectives": ("links set aside", "All"),
    "Training steps": ("training set aside", "grade A, all"),
    "FLUX.1 pictures": ("diffusion set aside", "All"),
    "Serving on one chip *": ("engines left out", "vllm-ascend, one chip"),
    "Serving on several chips *": ("engines left out", "vllm-ascend, several chips"),
}
"""By its words in the README, the table and the row of each."""


def headline_table(accuracy):
    lines = ["| What was measured | Rows | Median error % | p90 % |", "|---|--:|--:|--:|"]
    for words, (name, label) in HEADLINES.items():
        table = place_of(name).search(accuracy)[0].strip()
        rows = ([cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines())
        _, count, median, p90, *_ = next(row for row in rows if row[0] == label)
        lines.append(f"| {words} | {count} | {float(median):.0f} | {float(p90):.0f} |")
    return "\n".join(lines)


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
