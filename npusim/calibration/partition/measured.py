"""The partitioner's estimate against a user's measured kernels, before and after a calibration."""

from collections.abc import Sequence
from typing import Any

from compiler.target import Chip
from compiler.timing.cost_file import coefficients_for
from compiler.timing.estimate import CostModel
from compiler.timing.formula import Coefficients
from compiler.timing.traffic import Traffic
from npusim.calibration.device.cases import Case, beside_kernels_us
from npusim.calibration.device.fit import Fit
from npusim.calibration.device.parameters import BARRIER, Parameters
from npusim.results.errors import Errors


def against_measurements(cases: Sequence[Case], found: Fit, start: Chip, coefficients: Coefficients) -> dict[str, Any]:
    """Afterwards each kernel is estimated on a chip that was fitted without it. The coefficients saw no measurement."""
    unseen = found.held_out_parameters or [found.parameters] * len(cases)
    before = [_estimate_us(case, CostModel(start, coefficients_for(start)[0])) for case in cases]
    after = [_estimate_us(case, CostModel(own.on(start), coefficients)) for case, own in zip(cases, unseen)]
    measured = [case.measured_us for case in cases]
    return {
        "held_out": found.held_out_parameters is not None,
        "before": Errors.of(zip(before, measured))._asdict(),
        "after": Errors.of(zip(after, measured))._asdict(),
        "barrier_us": {"before": start.timing.barrier_us, "after": found.parameters.timing.barrier_us},
        "fitted_barrier": BARRIER in found.fitted and found.parameters != Parameters.of(start),
        "undetermined": found.undetermined,
        "at_bound": found.at_bound,
    }


def _estimate_us(case: Case, model: CostModel) -> float:
    chip = model.chip
    kernels_us = (model.kernel_us(program, Traffic.of(program, held, chip)) for program, held in case.launches(chip))
    return sum(kernels_us) + beside_kernels_us(case, chip)
