"""What the training framework costs beside the simulated kernels and links. `framework.toml` has the fitted values."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from compiler.target.chip import Cost, Rate, Section
from compiler.target.values import flattened, given_values, struct_of, values_of
from npusim.options.settings import Settings

FITTED = Path(__file__).with_name("framework.toml")
PREFIX = "framework."
"""That of its keys for --set."""


class Host(Section, frozen=True):
    launch_us: Cost = 40.0
    """Python, autograd and the driver, for one kernel or collective."""
    micro_batch_us: Cost = 3000.0
    """Fetching a micro-batch and its masks, while the device waits."""
    step_us: Cost = 30000.0
    """Timers, checks and logging, once a step."""


class Kernels(Section, frozen=True):
    """How much longer kernels take in a long job on all chips than alone."""

    product_factor: Rate = 1.0
    attention_factor: Rate = 1.0
    vector_factor: Rate = 1.0
    collective_factor: Rate = 1.0
    """For the collectives between kernels, where ranks wait for each other. Not for those fused with a matmul."""
    unfused_routing_factor: Rate = 2.0
    """The sorts, gathers and scatters that stand in for a fused kernel which moves tokens to their experts or back."""


class Checked(Section, frozen=True):
    """Measured over predicted times, of jobs that the fit had not seen, four times in five. 0 if unknown."""

    low: Cost = 0.0
    high: Cost = 0.0
    experts_low: Cost = 0.0
    experts_high: Cost = 0.0
    family: str = ""
    """That of the measured chips."""


class Framework(Section, frozen=True):
    host: Host = Host()
    kernels: Kernels = Kernels()
    checked: Checked = Checked()

    def overridden(self, overrides: Mapping[str, Any]) -> "Framework":
        """The range does not hold for other costs than were measured with it."""
        values = values_of(self)
        changed = struct_of(values | given_values(values, overrides, Framework), Framework)
        return changed if changed == self else replace(changed, checked=Checked())


@cache
def fitted_framework() -> Framework:
    return struct_of(flattened(tomllib.loads(FITTED.read_text(encoding="utf-8"))), Framework)


def without_costs(settings: Settings) -> tuple[Settings, dict[str, Any]]:
    """The settings of the hardware alone, and the overrides that are the framework's."""
    overrides = flattened(settings.overrides)
    costs = {key: value for key, value in overrides.items() if key.startswith(PREFIX)}
    return settings.changed(overrides={key: value for key, value in overrides.items() if key not in costs}), costs
