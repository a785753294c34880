"""Running a suite: a run folder for each workload, and one table."""

from npusim.suites.running import find_suite, run_suite

__all__ = ["find_suite", "run_suite"]
