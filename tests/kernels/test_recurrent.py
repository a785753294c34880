"""The LSTM kernel's time and traffic, against what its steps must cost."""

import pytest

import npusim
from npusim import ge


def run(steps, size, soc):
    with ge.Graph() as graph:
        weights = [graph.weight((4 * size, size)) for _ in range(2)]
        graph.output(ge.LSTM(graph.input("x", (steps, 4, size)), *weights)[0])
    return npusim.simulate(npusim.compile(graph, soc)).summary


@pytest.mark.parametrize("soc", ["910B2", "310P3"])
def test_steps_run_in_turn_and_reload_only_weights_that_outgrow_l1(soc):
    short, middle, long = (run(steps, 128, soc) for steps in (20, 40, 80))
    assert (long["kernel_count"], long["macs"]) == (1, 80 * 4 * 8 * 128**2)
    gaps = long["latency_us"] - middle["latency_us"], middle["latency_us"] - short["latency_us"]
    assert gaps[0] == pytest.approx(2 * gaps[1], rel=0.05)
    assert long["l2_bytes"] < 80 * 16 * 128**2 / 2
    assert run(20, 2048, soc)["l2_bytes"] > 20 * 16 * 2048**2
