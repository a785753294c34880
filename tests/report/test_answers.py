"""Each page answers the question that its run raises."""

import json
from collections import Counter

import pytest

import npusim
from tests.report.browsing import npusim_command, number, opened, shown_rows
from tests.report.conftest import CONFIG

LOAD = {"random_input_len": 1024, "random_output_len": 4, "num_prompts": 40}
LOAD_TRACES = "document.querySelector('#load .chart').data"
TIMELINE = "document.querySelector('#timeline .chart')"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    (path := tmp_path_factory.mktemp("model") / "tiny.json").write_text(CONFIG)
    return path


@pytest.fixture
def shown(chromium, tmp_path):
    def page_of(result):
        folder = result.save(tmp_path / "result")
        npusim_command("export", folder, "--format=html", "--no-advice", "-o", tmp_path / "r.html")
        return opened(chromium, tmp_path / "r.html")

    return page_of


def traces(page):
    return {trace["name"]: trace for trace in page.evaluate(LOAD_TRACES)}


def test_the_tail_a_request_and_a_step_open(shown, tiny):
    result = npusim.serve(tiny, max_num_seqs=2, **LOAD)
    last = result.requests.loc[result.requests.ttft_ms.idxmax()]
    share = (last.scheduled_ms - last.sent_ms) / last.ttft_ms
    with shown(result) as page:
        assert f"{last.ttft_ms:,.1f} ms to the first token, {share:.0%} of it waiting" in page.inner_text("#limits")
        page.fill("#requests input", "1024")
        assert len(shown_rows(page, "#requests")) == 15
        page.click("#requests tbody tr")
        assert "Until its first token" in page.inner_text("#requests .detail")
        page.click("#steps tbody tr")
        assert page.inner_text("#steps .detail code") == result.command(result["slowest_step"])


def test_preemptions_have_a_cost_and_marks(shown, tiny):
    result = npusim.serve(tiny, random_input_len=120, random_output_len=64, num_prompts=4, kv_cache_tokens=512)
    stalled = result.requests.query("preemptions > 0")
    assert (
        0 < result["preempted_ms"] == pytest.approx(stalled.lost_ms.sum()) and (stalled.lost_ms < stalled.e2el_ms).all()
    )
    with shown(result) as page:
        assert f"{result['recomputed_tokens']:,} tokens were computed again" in page.inner_text("#limits")
        assert sum(traces(page)["Preempted"]["customdata"]) == len(stalled)


def test_pools_say_which_one_limits_in_the_command_lines_words(shown, tiny, cli):
    printed = " ".join(cli("serve", tiny, "--prefill-tp", 2, "--num-prompts", 40, "--random-output-len", 4).out.split())
    with shown(npusim.serve(tiny, prefill_tp=2, **LOAD)) as page:
        assert "Limited by the prefill pool" in page.inner_text("header") and "prefill --tp 2" in page.inner_text(
            ".tags"
        )
        lines = page.locator("#limits dd").all_text_contents()
        assert len(lines) == 5 and all(line in printed for line in lines)
        assert lines[-1] == "Less sure: no server with separate pools was measured"
        assert {"For prefill", "For decode"} < set(traces(page))


def test_an_idle_server_is_drawn_idle_and_one_token_has_no_tpot(shown, tiny):
    result = npusim.serve(tiny, request_rate=0.5, **LOAD | {"random_output_len": 1, "num_prompts": 8})
    with shown(result) as page:
        running = traces(page)["Running"]["y"][:-1]
        busy_ms = (result.requests.end_ms - result.requests.scheduled_ms).sum()
        assert sum(running) / len(running) == pytest.approx(busy_ms / 1000 / result["duration"], rel=0.05)
        assert running.count(0) > 380 and "None" not in page.inner_text(".figures")


def test_a_capacity_page_shows_the_load_the_limits_and_the_judged_figures(shown, tiny):
    answer = npusim.capacity(tiny, ttft_ms=5000, tpot_ms=12.5, percentile=99, max_chips=1, max_concurrency=4, **LOAD)
    with shown(answer) as page:
        page.set_viewport_size({"width": 800, "height": 900})
        assert all(text in page.inner_text(".tags") for text in ("12.5 ms", "4 users", "1,024 tokens in", "1 chip"))
        card = page.inner_text(".figure:has-text('p99 TTFT') b")
        assert number(card.removesuffix(" ms")) == pytest.approx(answer.best["p99_ttft_ms"], rel=0.01)
        assert page.locator("#candidates .tag.best").bounding_box()["x"] < 600
        page.click("header button")
        assert page.evaluate("getSelection().toString()") == answer.launch


def test_the_hosts_time_is_named_and_belongs_to_layers(shown):
    decode = npusim.simulate(npusim.compile("qwen3_0_6b", params={"phase": "decode"}), launch="eager")
    with shown(decode) as page:
        share = decode.attribution["host"] / decode.latency_us
        assert f"{share:.0%} of the latency is spent waiting for the host" in page.inner_text("header")
    with shown(npusim.simulate(npusim.compile("googlenet", streams=3), launch="eager")) as page:
        assert page.locator("#kernels tfoot td:text-is('100.0')").count()


def test_a_layer_has_its_tiling_a_gap_is_launch_time_and_back_returns(shown):
    result = npusim.simulate(npusim.compile("resnet50", "310P3"))
    with shown(result) as page:
        first = shown_rows(page, "#kernels")[0]
        assert first["Tiling"] in set(result.kernels.query("macs > 0").tiling)
        hints = page.evaluate(f"{TIMELINE}.data[0].hovertext")
        assert "of launch time" in json.dumps(hints).replace("<br>", " ")
        assert max(len(line) for hint in hints for line in hint.split("<br>")) < 62
        page.click("#layers button")
        assert page.evaluate("scrollY") > 0
        page.go_back()
        page.wait_for_function("scrollY === 0")
        page.evaluate(f"Plotly.relayout({TIMELINE}, {{'xaxis.range[0]': 500, 'xaxis.range[1]': 600}})")
        page.press("#timeline .chart", "ArrowRight")
        start_us = result.kernels.set_index("name").start_us[page.inner_text("#timeline .chosen h4")]
        assert 400 < start_us < 600


def test_collectives_are_found_and_listed_and_a_pipeline_explains_its_throughput(shown, tiny):
    result = npusim.simulate(npusim.compile(tiny, tp=2, pp=2, params={"seq_len": 16}))
    counts = Counter(row["type"] for row in result.counted_kernels if row["engine"] == "HCCL")
    with shown(result) as page:
        assert {row["Collective"]: int(row["Count"]) for row in shown_rows(page, "#collectives")} == counts
        page.fill("#kernels input", "links")
        assert sum(int(row["Count"]) for row in shown_rows(page, "#kernels")) == sum(counts.values())
        assert "with 2 batches in flight" in page.inner_text(".figures")


def test_a_training_step_has_the_command_lines_headlines_its_pipeline_and_its_candidates(shown, tiny, cli):
    result = npusim.train(tiny, chips=3, pp=3, seq_length=256, global_batch_size=6, search=True)
    printed = " ".join(cli("train", *result.train).out.split())
    with shown(result) as page:
        for card in page.locator(".figure").all_inner_texts():
            assert " ".join(card.split("\n")[:2]) in printed
        bars = {trace["name"]: len(trace["x"]) for trace in page.evaluate(f"{TIMELINE}.data")}
        assert bars["forward"] == bars["backward"] == 3 * result["micro_batches"]
        assert len(shown_rows(page, "#candidates")) == len(result.candidates)


def printed_by(cli, *arguments):
    return " ".join(cli(*arguments).out.split())


def cards(page):
    return {card.split("\n")[0]: card.split("\n")[1] for card in page.locator(".figure").all_inner_texts()}


def report_of(chromium, folder):
    npusim_command("export", folder, "--format=html", "--no-advice", "-o", folder.with_suffix(".html"))
    return opened(chromium, folder.with_suffix(".html"))


def test_a_picture_has_the_command_lines_latency_energy_and_stages(chromium, cli, tmp_path):
    sizes = ("--param=height=128", "--param=width=128", "--param=stages=denoiser,vae")
    printed = printed_by(cli, "run", "flux_dev", *sizes, "-o", tmp_path / "flux")
    with report_of(chromium, tmp_path / "flux") as page:
        assert all(f"{label} {cards(page)[label]}" in printed for label in ("Latency", "Throughput", "Energy estimate"))
        times = page.locator("#stages .number").all_inner_texts()
        assert len(times) == 2 and all(time in printed for time in times)
        slowest = page.locator("#layers .number").first.inner_text()
        assert slowest in printed.partition("Slowest layers")[2].split(",")[0]
        shares = map(number, page.locator("#energy .number").all_inner_texts())
        assert sum(shares) == pytest.approx(100, abs=0.3)


def test_a_server_and_a_priced_fleet_have_the_command_lines_figures(chromium, cli, tiny, tmp_path):
    load = (tiny, "--random-input-len=32", "--random-output-len=4", "--num-prompts=20", "--request-rate=50")
    printed = printed_by(cli, "serve", *load, "-o", tmp_path / "served")
    with report_of(chromium, tmp_path / "served") as page:
        assert f"Energy estimate {cards(page)['Energy estimate']}" in printed
        throughput = number(printed.partition("Throughput ")[2].split()[0])
        assert number(next(iter(cards(page).values())).split()[0]) == pytest.approx(throughput, abs=0.5)
    limits = ("--ttft-ms=500", "--max-chips=1", "--price=910B2=1.5", "--workers=0")
    printed = printed_by(cli, "capacity", *load, *limits, "-o", tmp_path / "fleet")
    with report_of(chromium, tmp_path / "fleet") as page:
        assert all(f"{label} {cards(page)[label]}" in printed for label in ("Cost", "Energy estimate"))
        assert page.inner_text("header b") in printed


def test_a_comparison_has_the_command_lines_headline_and_rows(chromium, cli, tmp_path):
    for name, soc in (("a", "910B2"), ("b", "910B4")):
        npusim.simulate(npusim.compile("resnet18", soc)).save(tmp_path / name)
    sides = tmp_path / "a", tmp_path / "b"
    printed = printed_by(cli, "diff", *sides, "--format=html", "-o", tmp_path / "diff.html")
    with opened(chromium, tmp_path / "diff.html") as page:
        assert page.inner_text("header b").replace("→", "->").removesuffix(".") in printed
        rows = shown_rows(page, "#cause")
        assert rows and all(" ".join(row.values()) in printed for row in rows)
