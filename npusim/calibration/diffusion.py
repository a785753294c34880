"""Scores jobs of pictures and video. Nothing is fitted to them.

python -m npusim.calibration.diffusion MEASUREMENTS [--score] [--docs FILE]
"""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from npusim.calibration.device.scoring import Scored, table
from npusim.calibration.page import fitting_command, publish
from npusim.silicon.profiles.table import read_table

_SET_ASIDE = "FLUX"
_COLUMNS = ("model", "soc", "flags", "seconds", "grade")


def scored(folder: Path, set_aside: bool) -> list[Scored]:
    """Jobs of grade C, whose settings are mostly guesses, are left out."""
    rows = read_table(folder / "diffusion.csv", ["model"], "seconds".__eq__, f"It needs {', '.join(_COLUMNS)}.")
    return [
        _scored(folder / "configs" / "media" / model, soc, flags, float(seconds))
        for model, soc, flags, seconds, grade in zip(*map(rows.cells, _COLUMNS))
        if model.startswith(_SET_ASIDE) == set_aside and grade != "C"
    ]


def _scored(model: Path, soc: str, flags: str, seconds: float) -> Scored:
    with tempfile.TemporaryDirectory() as out:
        words = ["run", str(model), "--soc", soc, *shlex.split(flags), "--param", "pad_heads=true", "--json", "-o", out]
        ran = subprocess.run([sys.executable, "-m", "npusim", *words], capture_output=True, check=True)
    summary = json.loads(ran.stdout)
    times_us = (summary[key] for key in ("latency_us", "latency_low_us", "latency_high_us"))
    return Scored(model.name.partition("-")[0], 1e6 * seconds, *times_us)


@fitting_command(__doc__)
def main(folder: Path, score: bool, docs: Path | None) -> None:
    scores = scored(folder, score)
    if score:
        publish({"diffusion set aside": table("Set aside", [own._replace(group="All") for own in scores])}, docs)
    else:
        publish({"diffusion in view": table("In view", scores)}, docs)


if __name__ == "__main__":
    main()
