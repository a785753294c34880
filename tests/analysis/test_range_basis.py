"""The odds that a summary states for its range."""

import pytest

import npusim
from npusim.results.wording import range_basis


@pytest.mark.parametrize(("options", "has_odds"), [({}, True), ({"partition": "cost"}, False)], ids=["rules", "cost"])
def test_kernels_that_no_chip_has_run_get_no_odds(options, has_odds):
    summary = npusim.simulate(npusim.compile("resnet18", soc="310P3", **options)).summary
    assert summary["latency_high_us"] > summary["latency_us"]
    assert (range_basis(summary) == "four times in five") == has_odds
