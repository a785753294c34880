"""The pages of suites, of runs on several chips, of serving runs and of capacity searches."""

import json

import pandas
import pytest

import npusim
from tests.report.browsing import SAVED, number, opened, records, shown_rows, work_in_chromium


def test_a_suite_shows_sorts_and_saves_one_throughput_and_keeps_its_place(chromium, report):
    results = pandas.read_parquet(report("suite").with_suffix("") / "results.parquet").set_index("name")
    with opened(chromium, report("suite")) as page:
        work_in_chromium(page)
        assert "absent failed" in page.inner_text(".warning") and page.locator("#latencies .xtick").count() > 1
        page.click("#workloads th button:has-text('Throughput')")
        rows = shown_rows(page, "#workloads")
        assert [row["Workload"] for row in rows] == list(results.samples_per_s.dropna().sort_values().index[::-1])
        titles, *saved = records(page.locator("#workloads .table").evaluate(SAVED))
        bert = next(dict(zip(titles, fields)) for fields in saved if fields[0].startswith("bert"))
        expected = results.loc[bert["Workload"]]
        assert (bert["Throughput"], bert["Unit"]) == (f"{expected.samples_per_s:.1f}", "samples/s")
        assert bert["Low µs"] == f"{expected.latency_low_us:.0f}"

        page.set_viewport_size({"width": 1300, "height": 400})
        page.fill("#workloads input", "gemm")
        page.evaluate("new Promise(done => { addEventListener('scroll', () => setTimeout(done)); scrollTo(0, 230) })")
        page.click("#workloads a")
        page.wait_for_selector("#roofline .trace")
        link = page.get_attribute("nav a:has-text('Kernels')", "href")
        page.go_back()
        page.wait_for_selector("#workloads")
        assert (page.input_value("#workloads input"), page.evaluate("scrollY")) == ("gemm", 230)
    with opened(chromium, report("suite"), link) as page:
        assert page.inner_text("h1").startswith("gemm") and page.get_attribute(":focus", "id") == "kernels"
        page.click("nav a:has-text('All workloads')")
        page.wait_for_selector("#latencies .point")


def test_a_run_on_several_chips_shows_each_stage_and_its_links(chromium, report):
    result = npusim.load_run(report("chips").with_suffix(""))
    with opened(chromium, report("chips")) as page:
        work_in_chromium(page)
        assert "4 × Ascend910B2" in page.inner_text("h1") and "stands for 2" in page.inner_text("#ranks")
        assert [int(row["Rank"]) for row in shown_rows(page, "#ranks")] == result.planned_ranks
        cells = page.locator("#attribution .causes > *").all_text_contents()
        share = 100 * result.summary["cause_link_us"] / result.latency_us
        assert number(cells[cells.index("Links") + 3]) == pytest.approx(share, abs=0.1) and share > 5
        assert page.locator("#kernels tfoot td:text-is('100.0')").count()
        assert f"Rank {result.planned_ranks[1]}, stream 0" in page.text_content("#timeline .chart")
        page.select_option("#timeline select", "1")
        page.wait_for_selector("#timeline .ytick:has-text('Host')")


def test_a_serving_run_shows_its_distributions(chromium, report):
    requests = pandas.read_parquet(report("serve").with_suffix("") / "requests.parquet")
    with opened(chromium, report("serve")) as page:
        work_in_chromium(page)
        first = next(row for row in shown_rows(page, "#latencies") if "TTFT" in row["Latency"])
        assert (first["Mean ms"], first["p99 ms"]) == tuple(
            f"{x:.2f}" for x in (requests.ttft_ms.mean(), requests.ttft_ms.quantile(0.99))
        )
        curves = page.evaluate("[...document.querySelectorAll('#distributions .chart')].map(own => own.data[0].x)")
        medians = [requests[name].median() for name in ("ttft_ms", "tpot_ms", "e2el_ms")]
        assert [curve[50] for curve in curves] == pytest.approx(medians)


def test_a_capacity_search_shows_its_best_candidate(chromium, report):
    found = json.loads((report("capacity").with_suffix("") / "capacity.json").read_text())
    with opened(chromium, report("capacity")) as page:
        work_in_chromium(page)
        assert found["verdict"] in page.inner_text("header") and found["launch"] == page.inner_text("header code")
        page.fill("#candidates input", "best")
        (best,) = shown_rows(page, "#candidates")
        assert best["Tokens/s a chip"] == f"{found['best']['output_throughput_per_chip']:,.1f}"
