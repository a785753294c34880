"""What a run with values has to say of its numbers."""

import math
from collections.abc import Callable
from dataclasses import replace

from compiler.ir import Graph
from compiler.options import Options
from compiler.plan.plan import Origin
from npusim.host.run import Execution
from npusim.results.numerics import KEEP_DTYPE_FILE, Findings
from npusim.runs.numerics.bench import Bench
from npusim.runs.numerics.search import TOLERANCE, find_cure

Timer = Callable[[Graph, Options], float]
"""The latency of a model that is compiled with these options."""


def findings_of(execution: Execution, origin: Origin | None, latency_with: Timer) -> Findings:
    overflow = execution.overflow
    found = Findings(
        {"first_overflow": overflow.layer if overflow else None}, [overflow.sentence] if overflow else [], []
    )
    if origin and origin.model is not None:
        model, options = origin.model, origin.options
        bench = Bench(model, execution.plan.chip, options, execution.inputs)
        _check(bench, lambda kept: latency_with(model, replace(options, keep_dtype=kept, dump_passes=None)), found)
    elif execution.plan.options.get("check_precision"):
        found.warnings.append("A saved plan holds no fp32 model, so precision was not checked. Run the model itself.")
    elif overflow:
        found.warnings[0] += " The outputs may be wrong. --check-precision finds the layers to keep in fp32."
    return found


def _check(bench: Bench, latency_keeping: Callable[[tuple[str, ...]], float], found: Findings) -> None:
    comparison = bench.compare()
    found.figures.update({"output_error": _finite(comparison.error), "keep_dtype": list(bench.kept)})
    if comparison.error > TOLERANCE:
        cure = find_cure(bench, comparison)
        off = f"differ from fp32's by {comparison.error:.1%}" if comparison.error < math.inf else "are unlike fp32's"
        if cure.layers is None:
            cause = "The model's own dtypes, or the Cube's, are too narrow: try bf16, or scale the values down."
            found.warnings.append(f"The outputs {off}, and keeping every layer's dtype does not cure that. {cause}")
        else:
            kept = [*bench.kept, *cure.layers]
            found.figures.update(
                {"keep_dtype": kept, "cured_error": cure.error, "cured_latency_us": latency_keeping(tuple(kept))}
            )
            effect = "cure that" if cure.error <= TOLERANCE else f"bring that to {cure.error:.1%}, but no list cures it"
            found.warnings.append(f"The outputs {off}. With --keep-dtype, the layers in {KEEP_DTYPE_FILE} {effect}.")
    listed = set(found.figures["keep_dtype"] or ())
    for node, dtype, close in comparison.readings.values():
        layer = node.layers[0] if node.layers else node.name
        found.rows.append(
            {
                "layer": layer,
                "node": node.name,
                "op": node.op,
                "dtype": dtype.value,
                "largest_value": close.largest,
                "not_finite_share": close.not_finite_share,
                "cosine": close.cosine,
                "relative_error": close.relative_error,
                "keep": layer in listed,
            }
        )


def _finite(error: float) -> float | None:
    return error if error < math.inf else None
