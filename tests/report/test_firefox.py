import pytest

from tests.report.browsing import work_in


@pytest.mark.parametrize("kind", ["decode", "chips", "suite", "serve", "capacity"])
def test_each_kind_of_report_works_in_firefox(firefox, report, kind):
    firefox.open(report(kind))
    assert firefox.evaluate("document.querySelector('main section') !== null") and not firefox.faults
    work_in(firefox.evaluate, firefox.press_tab)
    assert not firefox.faults
