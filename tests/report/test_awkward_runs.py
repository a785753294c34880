"""Reports of runs with hostile names, thousands of kernels, an overflow, or a model that is gone."""

import csv
import json
import re
from pathlib import Path

import npusim
from npusim import ge
from tests.report.browsing import opened, shown_rows


def data_of(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', Path(path).read_text("utf-8"), re.DOTALL)[1])


def column(page, number):
    return page.locator(f"#kernels tbody tr td:nth-child({number})").all_text_contents()


def test_a_runs_page_works_offline_and_names_stay_text(chromium, cli, dense_model, awkward_names):
    cli("run", dense_model("<i>dense.onnx"), "--input-shape", "x:64,256", "--launch", "eager", "--out", "run")
    assert cli("export", "run", "--format", "html", "-o", "report.html").status == 0
    with opened(chromium, "report.html") as page:
        assert page.inner_text("h1") == "<i>dense on Ascend910B2" and page.title().startswith("<i>dense")
        assert all(page.locator(f"#{name} .trace").count() for name in ("timeline", "roofline", "memory"))
        assert "--launch graph" in page.inner_text("#advice") and "ub_fusion" in page.inner_text("#decisions")
        assert any(name in page.text_content("#layers") for name in awkward_names)

        page.select_option("#kernels select", "nothing")
        assert set(awkward_names) <= set(column(page, 1))
        page.click("#kernels th button:has-text('Start')")
        starts = [float(text) for text in column(page, 4)]
        assert starts == sorted(starts, reverse=True)
        with page.expect_download() as download:
            page.click("#kernels .save")
        with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
            assert {"'=1+1", awkward_names[0]} <= {row["Name"] for row in csv.DictReader(file)}
        page.fill("#kernels input[type=search]", "onerror")
        assert column(page, 1) == [awkward_names[2]]

        place = page.evaluate("document.querySelector('#timeline .chart').shown.findIndex(own => own.name[1] == 'b')")
        page.locator("#timeline .bars .point").nth(place).scroll_into_view_if_needed()
        page.locator("#timeline .bars .point").nth(place).hover(force=True)
        assert awkward_names[3] in page.wait_for_selector("#timeline .hovertext").text_content()
        page.locator("#timeline .bars .point").nth(place).click(force=True)
        assert awkward_names[3] in page.wait_for_selector("#timeline .chosen h4").text_content()
        assert not page.locator("main img, main script, main i").count()


def test_a_long_timeline_shows_single_kernels_once_zoomed(chromium, cli):
    with ge.Graph("long") as graph:
        x = graph.input("x", (64, 64))
        for _ in range(2000):
            x = ge.Neg(x)
        graph.output(x)
    npusim.simulate(npusim.compile(graph, opt_level=1)).save("run")
    assert "Python object" in cli("export", "run", "--format", "html", "-o", "report.html").err
    with opened(chromium, "report.html") as page:
        shown = "document.querySelector('#timeline .chart').shown.filter(own => own.lane == 'Stream 0' && !own.idle)"
        assert page.evaluate(f"{shown}.length") < 1000
        assert page.evaluate(f"{shown}.reduce((total, own) => total + (own.count ?? 1), 0)") == 2000
        assert "Python object" in page.inner_text("#advice")
        page.locator("#timeline .chart").scroll_into_view_if_needed()
        box = page.locator("#timeline .nsewdrag").first.bounding_box()
        page.mouse.move(box["x"] + 300, box["y"] + 10)
        page.mouse.down()
        page.mouse.move(box["x"] + 380, box["y"] + 10, steps=3)
        page.mouse.up()
        page.wait_for_function(f"() => {shown}.every(own => own.kernel)")
        assert 50 < page.evaluate(f"{shown}.length") < 300


def test_an_overflow_is_shown_with_its_cure(chromium, cli):
    with ge.Graph("loud") as graph:
        x = graph.input("x", (8, 64), "fp32", values=(50, 100))
        graph.output(y=ge.Sqrt(ge.ReduceSum(x * x, axes=1, node_name="total")))
    result = npusim.simulate(npusim.compile(graph, precision="fp16", check_precision=True))
    assert cli("export", result.save("run"), "--format", "html", "--no-advice", "-o", "report.html").status == 0
    with opened(chromium, "report.html") as page:
        assert page.inner_text("#precision dt:has-text('First overflow') + dd") == "total"
        total = next(row for row in shown_rows(page, "#precision") if row["Layer"] == "total")
        assert (total["Not finite %"], total["Keep its dtype"]) == ("100.0", "keep")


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
