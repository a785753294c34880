"""Refits the shipped cost models, one for each architecture: `python -m npusim.calibration.partition.presets`."""

from compiler.target import load_chip
from compiler.target.names import preset, preset_names
from compiler.timing.cost_file import PRESETS, cost_text
from npusim.batch.schedule import Pool
from npusim.calibration.partition.calibrate import default_suite, sample_suite
from npusim.calibration.partition.fitting import fit
from npusim.options.settings import Settings
from npusim.studies.entries import workloads_of

PREFERRED = ("Ascend910B2", "Ascend310P3")


def main() -> None:
    chips = {preset(name).architecture: name for name in reversed([*PREFERRED, *preset_names()])}
    for architecture, name in sorted(chips.items()):
        chip = load_chip(name)
        samples, failures = sample_suite(workloads_of(default_suite(), Settings()), chip, Pool())
        text = cost_text(fit(list(samples.values()), chip), {"name": name})
        (PRESETS / f"{architecture}.toml").write_text(text, encoding="utf-8")
        print(f"{architecture}: fitted on {name} to {len(samples)} workloads")
        for workload, error in failures.items():
            print(f"  without {workload}: {error}")


if __name__ == "__main__":
    main()
