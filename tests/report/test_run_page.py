"""What the page of a run says, against the run's own tables."""

import json
import re

import pytest

import npusim
from npusim import ge
from npusim.results.attribution import slowest_layers
from tests.report.browsing import npusim_command, number, opened, shown_rows, work_in_chromium

TIMELINE = "document.querySelector('#timeline .chart')"
FILTER = "#kernels input[type=search]"


@pytest.fixture(scope="module")
def result(report):
    return npusim.load_run(report("decode").with_suffix(""))


@pytest.fixture(scope="module")
def loaded(chromium, report):
    with opened(chromium, report("decode")) as page:
        yield page


@pytest.fixture
def page(loaded):
    loaded.select_option("#kernels select", "layer")
    loaded.fill(FILTER, "")
    return loaded


def test_tab_reaches_everything_and_tables_save_what_they_show(page):
    work_in_chromium(page)


def test_headings_swallow_no_keys(page):
    page.evaluate(
        "() => { window.eaten = []; addEventListener('keydown', e => e.defaultPrevented && eaten.push(e.key)) }"
    )
    page.focus("#kernels th button:has-text('Each')")
    for key in ("Control+f", "F2", "Space", "Tab"):
        page.keyboard.press(key)
    assert page.evaluate("eaten") == [] and page.text_content(":focus") == "Total µs"
    assert page.text_content("#kernels th[aria-sort]") == "Each µs"


def test_rows_and_kernels_open_from_the_keyboard(page, result):
    for section in ("#kernels", "#decisions"):
        page.locator(f"{section} tbody button").first.press("Enter")
        assert "Layers" in page.inner_text(f"{section} .detail")
    second = result.rows("kernels")[1]["name"]
    for key in ("ArrowRight", "ArrowRight"):
        page.press("#timeline .chart", key)
    assert page.inner_text("#timeline .chosen h4") == second
    page.keyboard.press("Enter")
    assert page.input_value(FILTER) == second and page.locator("#kernels :focus[aria-expanded=true]").count()


def test_a_tokens_time_adds_up_and_the_cache_is_stated(page, result):
    cells = page.locator("#attribution .causes > *").all_text_contents()
    shares = dict(zip(cells[::4], map(number, cells[3::4])))
    assert set(shares) == {"Weights", "Attention and cache", "Links", "Launch", "The rest"}
    assert sum(shares.values()) == pytest.approx(100) and shares["Links"] == 0
    for part, family in (("Weights", "matmul"), ("Attention and cache", "attention")):
        own = [row["duration_us"] - row["cause_launch_us"] for row in result.rows("kernels") if row["family"] == family]
        assert shares[part] == pytest.approx(100 * sum(own) / result.latency_us, abs=1.5)
    cache = f"{result.summary['kv_cache_bytes'] / 2**20:.1f} MiB"
    assert cache in page.inner_text(".figure:has-text('KV cache')") and cache in page.text_content("#memory .legend")
    assert "context of 700 tokens" in page.inner_text(".figures")


def test_a_filter_keeps_one_block_and_totals_it(page, result):
    page.fill(FILTER, "layers.2.mlp")
    rows, own = shown_rows(page, "#kernels"), [row for row in result.rows("kernels") if "layers.2.mlp" in row["name"]]
    assert rows and all(row["Name"].startswith("layers.2.mlp") for row in rows)
    total = [text for text in page.locator("#kernels tfoot td").all_text_contents() if text]
    assert total[:3] == ["Total", str(len(own)), f"{sum(row['duration_us'] for row in own):.1f}"]


def test_any_text_in_the_table_finds_its_rows(page):
    for row in shown_rows(page, "#kernels")[:3]:
        for title in ("Name", "Type", "Bound", "Total µs"):
            page.fill(FILTER, row[title].upper().replace("Μ", "µ"))
            assert row in shown_rows(page, "#kernels"), title
    page.fill(FILTER, "layers.*.down_proj")
    assert [row["Name"] for row in shown_rows(page, "#kernels")] == ["layers.*.mlp.down_proj x3"]


def test_there_is_one_slowest_layer_and_it_can_be_clicked(page, result):
    (slowest,) = slowest_layers(result.rows("layers"), 1)
    page.locator("#layers button").first.click()
    assert (
        page.text_content("#kernels :focus") == page.locator("#layers button").first.text_content() == slowest["name"]
    )
    top = max(shown_rows(page, "#kernels"), key=lambda row: number(row["Latency %"]))
    assert (top["Name"], top["Latency %"]) == (slowest["name"], f"{100 * slowest['time_us'] / result.latency_us:.1f}")


def test_a_double_click_on_a_kernel_shows_the_whole_timeline_and_nothing_jumps(page):
    page.press("#timeline .chart", "0")
    whole = page.evaluate(f"{TIMELINE}.layout.xaxis.range")
    page.keyboard.press("+")
    assert page.evaluate(f"{TIMELINE}.layout.xaxis.range") != whole
    page.evaluate(f"{TIMELINE}.scrollIntoView()")
    chart, top = page.locator("#timeline .nsewdrag").first.bounding_box(), page.evaluate("scrollY")
    are_kernels = page.evaluate(f"{TIMELINE}.shown.map(own => Boolean(own.kernel))")
    bars = page.locator("#timeline .bars .point").evaluate_all("all => all.map(bar => bar.getBoundingClientRect())")
    in_view = [
        bar
        for bar, is_kernel in zip(bars, are_kernels)
        if is_kernel and chart["x"] <= bar["left"] and bar["right"] <= chart["x"] + chart["width"]
    ]
    widest = max(in_view, key=lambda bar: bar["width"])
    x, y = widest["x"] + widest["width"] / 2, widest["y"] + widest["height"] / 2
    page.mouse.move(x, y)
    page.wait_for_selector("#timeline .hovertext")
    page.mouse.dblclick(x, y)
    page.wait_for_function(f"() => {TIMELINE}.layout.xaxis.range.every((end, at) => end === {whole}[at])")
    assert (page.evaluate("scrollY"), page.input_value("#kernels select")) == (top, "layer")


def test_the_timelines_dram_rate_is_the_one_in_the_kernels_row(page, result):
    kernel = max(result.rows("kernels"), key=lambda row: row["dram_bytes"])
    page.press("#timeline .chart", "0")
    times, rates = page.evaluate(f"(({{x, y}}) => [x, y])({TIMELINE}.data.find(own => own.name === 'DRAM'))")
    rate = [rate for time, rate in zip(times, rates) if time < kernel["start_us"] + kernel["duration_us"] / 2][-1]
    page.select_option("#kernels select", "nothing")
    page.fill(FILTER, kernel["name"])
    assert shown_rows(page, "#kernels")[0]["DRAM GB/s"] == f"{rate:,.0f}" and rate > 100


def test_a_kernels_details_fit_a_narrow_window(page):
    page.set_viewport_size({"width": 800, "height": 900})
    page.locator("#kernels tbody button").first.click()
    box = page.locator("#kernels .scroll").bounding_box()
    edges = page.locator("#kernels .detail :is(.number, dd)").evaluate_all(
        "all => all.map(x => x.getBoundingClientRect().right)"
    )
    page.set_viewport_size({"width": 1300, "height": 900})
    assert len(edges) > 10 and max(edges) <= box["x"] + box["width"]


def test_the_headline_advice_can_be_followed_today_and_has_its_caveat(page):
    headline, advice = page.inner_text("header p"), page.inner_text("#advice")
    assert "Double the DRAM" in advice.partition("With another chip")[2]
    assert "--param quant=" in headline and "Check the model's accuracy" in headline and "Double" not in headline


def test_a_changed_chip_is_a_warning(page, result):
    warning = page.locator(".warning").first.inner_text()
    assert "dram.bandwidth_gb_s = 200" in warning and result.summary["no_range_reason"] in warning


def test_labels_on_every_cause_have_a_contrast_of_at_least_4_5(page):
    def luminance(colour):
        channels = [int(part) / 255 for part in re.findall(r"\d+", colour)]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    pairs = page.evaluate("""async () => {
        const [{stack}, {report}] = await Promise.all([import('npusim/causes.js'), import('npusim/data.js')]);
        const times = Object.fromEntries([...Object.keys(report.causes), 'unheard_of'].map(cause => [cause, 1]));
        return [...stack(times).children].map(({style}) => [style.color, style.backgroundColor]);
    }""")
    ratios = [max(both) / min(both) for both in ([*map(luminance, pair)] for pair in pairs)]
    assert len(ratios) > 13 and min(ratios) >= 4.5


def test_gaps_are_named_and_unknown_causes_and_empty_rooflines_are_explained(chromium, tmp_path):
    with ge.Graph("two") as graph:
        x = graph.input("x", (512, 512))
        first = ge.MatMul(x, graph.weight((512, 512)), node_name="first")
        with graph.stream("side"):
            side = ge.MatMul(first, graph.weight((512, 4096)), node_name="side")
        graph.output(ge.ReduceSum(side, axes=1, node_name="joined"))
    result = npusim.simulate(npusim.compile(graph, opt_level=1))
    for row in result.rows("kernels"):
        row["dram_bytes"] = 0.0
    npusim_command(
        "export", result.save(tmp_path / "run"), "--format=html", "--no-advice", "-o", path := tmp_path / "r.html"
    )
    path.write_text(path.read_text("utf-8").replace('"launch":{"name"', '"other":{"name"'), "utf-8")
    streams = {row["name"]: row["stream"] for row in result.rows("kernels")}
    with opened(chromium, path) as page:
        labels = page.locator("#timeline .bartext").all_text_contents()
        assert set(streams) < set(labels) and any(label.startswith("waits for side") for label in labels)
        hints = json.dumps(page.evaluate(f"{TIMELINE}.data[0].hovertext")).replace("<br>", " ")
        assert f"On stream {streams['side']}, it waited for first on stream {streams['first']}" in hints
        assert "on launch" in page.inner_text("#attribution")
        page.select_option("#roofline select", "dram")
        assert "reads or writes DRAM" in page.text_content("#roofline .chart")
