"""The one runner of many independent points, which suites, sweeps and calibration share."""

from npusim.batch.schedule import Outcome, Pool, run_all, run_each

__all__ = ["Outcome", "Pool", "run_all", "run_each"]
