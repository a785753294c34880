"""Whatever passes run, a graph's values stay the same. Every compile also runs the plan checker."""

import pytest

from compiler.ir import symbol
from compiler.passes import PIPELINE
from tests.passes.random_graphs import RandomGraph
from tests.passes.support import COUPLED, COUPLED_FP32, SPLIT, checked_plan

CHIPS = (SPLIT, COUPLED_FP32)
OFF_BY_DEFAULT = tuple(step.name for step in PIPELINE if not step.default_on)
SWITCHABLE = [step.name for step in PIPELINE if step.default_on and not step.required]


@pytest.mark.parametrize("seed", range(24))
def test_both_levels_give_the_values_of_the_graph_as_written(seed):
    graph, chip = RandomGraph(seed).graph, CHIPS[seed % 2]
    checked_plan(graph, chip, opt_level=1)
    checked_plan(graph, chip, streams=1 + seed % 3)
    checked_plan(graph, chip, enable_passes=OFF_BY_DEFAULT, reusable_inputs=("image", "tokens"))


@pytest.mark.parametrize("name", SWITCHABLE)
def test_values_stay_with_each_pass_off(name):
    for seed in range(3):
        seed += 100 + 3 * SWITCHABLE.index(name)
        checked_plan(RandomGraph(seed).graph, CHIPS[seed % 2], disable_passes=(name,))


@pytest.mark.parametrize("seed", range(200, 212))
def test_narrow_precisions_stay_close(seed):
    precision, chip, tolerance = [("fp16", COUPLED, 0.02), ("mixed", COUPLED, 0.02), ("bf16", SPLIT, 0.1)][seed % 3]
    checked_plan(RandomGraph(seed).graph, chip, tolerance, precision=precision)


@pytest.mark.parametrize("seed", range(300, 312))
def test_a_plan_for_a_range_is_right_below_its_bound(seed):
    graph = RandomGraph(seed, batch=symbol("n", 1, 16)).graph
    checked_plan(graph, CHIPS[seed % 2], sizes={"n": 1 + seed % 3})
