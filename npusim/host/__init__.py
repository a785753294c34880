"""The host's side of a run: binding a plan to addresses and issuing its tasks to the device."""

from npusim.host.run import Execution, run_plan

__all__ = ["Execution", "run_plan"]
