from benchmarks.changes.differences import Difference, differences


def test_changed_and_lost_figures_differ_and_new_ones_do_not():
    before = {"latency_us": 1.0, "lost": 1, "rows": [{"a": 1}, {"a": 2}], "names": ["x"], "npusim_version": "1"}
    after = {"latency_us": 1.001, "new": 1, "rows": [{"a": 1, "b": 0}, {"a": 3}], "names": [], "npusim_version": "2"}
    assert list(differences(before, after)) == [
        Difference("/latency_us", 1.0, 1.001),
        Difference("/lost", 1, "(absent)"),
        Difference("/rows[1]/a", 2, 3),
        Difference("/names (length)", 1, 0),
    ]


def test_rounding_is_no_difference():
    assert not list(differences([0.1 + 0.2, float("nan")], [0.3, float("nan")]))
