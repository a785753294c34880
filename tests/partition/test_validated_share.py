import npusim


def test_kernels_that_cann_lacks_do_not_count_as_validated():
    rules, cost = (npusim.simulate(npusim.compile("resnet18", partition=name)) for name in ("rules", "cost"))
    assert "compound" not in set(rules.kernels.family)
    compound_us = cost.kernels.duration_us[cost.kernels.family == "compound"].sum()
    assert compound_us > 0
    assert cost.summary["validated_share"] <= 1 - compound_us / cost.kernels.duration_us.sum() + 1e-9
