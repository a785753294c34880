import csv
import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import npusim
from npusim import ge

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@contextmanager
def opened(browser, path):
    """The page, offline. Afterwards it must have logged nothing, asked for nothing, and run none of a user's text."""
    with browser.new_context(offline=True, viewport={"width": 1300, "height": 900}) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or faults.append(request.url))
        page.goto(Path(path).absolute().as_uri())
        assert not faults
        page.wait_for_selector(".main-svg")
        yield page
        assert page.evaluate("window.attacked") is None
        assert "[object" not in page.inner_text("main") and not re.search(r"NaN|undefined", page.inner_text("main"))
        assert not faults


def data_of(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', Path(path).read_text("utf-8"), re.DOTALL)[1])


def column(page, number):
    return page.locator(f"#kernels tbody tr td:nth-child({number})").all_text_contents()


def test_a_runs_page_works_offline_and_names_stay_text(browser, cli, dense_model, awkward_names):
    cli("run", dense_model("<i>dense.onnx"), "--input-shape", "x:64,256", "--launch", "eager", "--out", "run")
    assert cli("export", "run", "--format", "html", "-o", "report.html").status == 0
    with opened(browser, "report.html") as page:
        assert page.inner_text("h1") == "<i>dense on Ascend910B2" and page.title().startswith("<i>dense")
        assert all(page.locator(f"#{name} .trace").count() for name in ("timeline", "roofline", "memory"))
        assert "--launch graph" in page.inner_text("#advice") and "ub_fusion" in page.inner_text("#decisions")
        assert any(name in page.text_content("#attribution") for name in awkward_names)

        page.uncheck("#kernels input[type=checkbox]")
        assert set(awkward_names) <= set(column(page, 1))
        page.click("#kernels th:has-text('Start')")
        starts = [float(text) for text in column(page, 4)]
        assert starts == sorted(starts, reverse=True)
        with page.expect_download() as download:
            page.click("#kernels .save")
        with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
            assert {"'=1+1", awkward_names[0]} <= {row["Kernel"] for row in csv.DictReader(file)}
        page.fill("#kernels input[type=search]", "onerror")
        assert column(page, 1) == [awkward_names[2]]

        place = page.evaluate("document.querySelector('#timeline .chart').shown.findIndex(own => own.name[1] == 'b')")
        page.locator("#timeline .bars .point").nth(place).scroll_into_view_if_needed()
        page.locator("#timeline .bars .point").nth(place).hover(force=True)
        assert awkward_names[3] in page.wait_for_selector("#timeline .hovertext").text_content()
        page.locator("#timeline .bars .point").nth(place).click(force=True)
        assert awkward_names[3] in page.wait_for_selector("#kernels .detail").text_content()
        assert not page.locator("main img, main script, main i").count()


def test_a_long_timeline_shows_single_kernels_once_zoomed(browser, cli):
    with ge.Graph("long") as graph:
        x = graph.input("x", (64, 64))
        for _ in range(2000):
            x = ge.Neg(x)
        graph.output(x)
    npusim.simulate(npusim.compile(graph, opt_level=1)).save("run")
    assert "Python object" in cli("export", "run", "--format", "html", "-o", "report.html").err
    with opened(browser, "report.html") as page:
        shown = "document.querySelector('#timeline .chart').shown.filter(own => own.lane == 'Stream 0')"
        assert page.evaluate(f"{shown}.length") < 1000
        assert page.evaluate(f"sum({shown}, own => own.count ?? 1)") == 2000
        assert "Python object" in page.inner_text("#advice")
        page.locator("#timeline .chart").scroll_into_view_if_needed()
        box = page.locator("#timeline .nsewdrag").first.bounding_box()
        page.mouse.move(box["x"] + 300, box["y"] + 10)
        page.mouse.down()
        page.mouse.move(box["x"] + 380, box["y"] + 10, steps=3)
        page.mouse.up()
        page.wait_for_function(f"() => {shown}.every(own => own.kernel)")
        assert 50 < page.evaluate(f"{shown}.length") < 300


def test_a_suites_page_leads_to_each_run(browser, cli):
    entries = ['name = "<script>"\nmodel = "topk"', 'model = "gemm"', 'model = "llama3_70b"\nname = "too large"']
    Path("mine.toml").write_text("".join(f"[[workload]]\n{entry}\n" for entry in entries))
    cli("suite", "mine.toml", "--param", "layers=60", "--out", "suite", "--workers", 0)
    assert cli("export", "suite", "--format", "html", "-o", "report.html", "--no-advice").status == 0
    with opened(browser, "report.html") as page:
        assert page.locator("#workloads a").all_text_contents() == ["<script>", "gemm"]
        assert "too large failed" in page.inner_text(".warning")
        page.click("#workloads a:has-text('gemm')")
        page.wait_for_selector("#roofline .trace")
        assert page.inner_text("h1").startswith("gemm")
        page.click("nav a:has-text('All workloads')")
        page.wait_for_selector("#latencies .trace")


def test_kept_advice_outlives_the_model(cli, dense_model, awkward_names):
    model = Path(dense_model("dense.onnx"))
    cli("run", model, "--input-shape", "x:8,256", "--out", "kept", "--advise")
    cli("run", model, "--input-shape", "x:8,256", "--out", "plain")
    model.unlink()
    assert cli("export", "kept", "--format", "html", "-o", "kept.html").err == ""
    assert data_of("kept.html")["runs"][0]["advice"]["suggestions"]
    assert "no longer at" in cli("export", "plain", "--format", "html", "-o", "plain.html").err
    assert awkward_names[0] not in Path("plain.html").read_text("utf-8")
    assert awkward_names[0] in [kernel["name"] for kernel in data_of("plain.html")["runs"][0]["kernels"]]
