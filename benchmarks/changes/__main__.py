"""From the repository's root: python -m benchmarks.changes BEFORE [AFTER]"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.bench import REPOSITORY
from benchmarks.changes import record
from benchmarks.changes.cases import CASES
from benchmarks.changes.differences import differences

_MOST_SHOWN = 6


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("before")
@click.argument("after", required=False)
@click.option("--only", metavar="TEXT", default="", help="Only the commands that hold this text.")
@click.option("--scratch", type=click.Path(file_okay=False), help="Keep each commit's results here, for the next time.")
def main(before: str, after: str | None, only: str, scratch: str | None) -> None:
    """Run many commands at the commit BEFORE, and at AFTER or in the working tree. Exits 1 if any result differs."""
    cases = [case for case in CASES if only in case]
    changed = 0
    with TemporaryDirectory() as temporary:
        kept = Path(scratch or temporary).resolve()
        old = _results_of_commit(before, cases, kept)
        new = _results_of_commit(after, cases, kept) if after else _results(REPOSITORY, cases, Path(temporary, "now"))
        for case in cases:
            outcomes = [json.loads(record.file_of(folder, case).read_text()) for folder in (old, new)]
            found = list(differences(*outcomes))
            if found:
                changed += 1
                click.echo(f"{case}: {len(found)} differences")
            for difference in found[:_MOST_SHOWN]:
                click.echo(f"  {difference.place}: {difference.before!r:.200} -> {difference.after!r:.200}")
    click.echo(f"{changed} of {len(cases)} commands changed.")
    raise SystemExit(1 if changed else 0)


def _results_of_commit(revision: str, cases: list[str], kept: Path) -> Path:
    commit = _git("rev-parse", f"{revision}^{{commit}}").decode().strip()
    source = kept / commit / "source"
    if not source.is_dir():
        source.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", source], input=_git("archive", commit), check=True)
    return _results(source, cases, kept / commit)


def _results(source: Path, cases: list[str], folder: Path) -> Path:
    """Runs the cases that `folder` lacks, in a process for each core."""
    folder.mkdir(parents=True, exist_ok=True)
    missing = [case for case in cases if not record.file_of(folder, case).exists()]
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    count = min(os.cpu_count() or 1, len(missing))
    workers = [
        subprocess.Popen([sys.executable, record.__file__, folder, *missing[first::count]], env=environment)
        for first in range(count)
    ]
    statuses = [worker.wait() for worker in workers]
    if any(statuses):
        raise click.ClickException(f"The commands could not be run from {source}.")
    return folder


def _git(*arguments: str) -> bytes:
    ended = subprocess.run(["git", *arguments], cwd=REPOSITORY, capture_output=True)
    if ended.returncode:
        raise click.ClickException(ended.stderr.decode().strip())
    return ended.stdout


if __name__ == "__main__":
    main()
