"""The server against schedules worked out by hand. A step takes 1 ms, and 0.01 ms more for each token."""

import random

import numpy as np
import pytest

from npusim.serving import replica
from npusim.serving.engine import HostCosts, Scheduling
from npusim.serving.figures import figures_of, request_times_ms
from npusim.serving.pages import Footprint
from npusim.serving.pools import is_overloaded
from npusim.serving.request_files import Request
from npusim.serving.scheduler import Rules
from npusim.serving.server import Pool, run_benchmark
from npusim.serving.steps import StepCost

PAGE = 4


def pool(
    pages=1000,
    ranks=1,
    together=False,
    lanes=1,
    drafts=0,
    accepted=1,
    prefills=False,
    cached_us=0,
    spread=0,
    late=False,
    **limits,
):
    lead = limits.get("async_scheduling", False) and lanes == 1

    def price(batches, _lead_us):
        batch = max(batches, key=lambda own: (len(own.offsets) + sum(new for new, _ in own.chunks), own.cached_tokens))
        tokens = len(batch.offsets) + sum(new for new, _ in batch.chunks)
        time_us = 1000 + 10 * tokens + cached_us * max(own.cached_tokens for own in batches)
        return StepCost((time_us / lanes,) * lanes, (0, time_us, 0, 0), "graph", tokens, batch, lead * time_us)

    rules = Rules(
        Scheduling(**limits), Footprint(PAGE, int), pages * PAGE, drafts, accepted, lanes, prefills, spread, 0, late
    )
    return Pool("prefill" if prefills else "server", ranks, together, rules, price)


def served(requests, concurrency=None, **options):
    return run_benchmark([Request(*each) for each in requests], [pool(**options)], HostCosts(), concurrency)


def times(benchmark, *names):
    return [request_times_ms(benchmark)[name].round(6).tolist() for name in names]


def figures(benchmark):
    return figures_of(benchmark, HostCosts())


def batches(benchmark):
    return [(each.decoding, each.cost.batch.chunks, each.count) for each in benchmark.history.steps]


def test_running_requests_go_first_and_prompts_are_chunked_into_what_is_left():
    benchmark = served([(0, 6, 4), (0, 10, 2)], max_num_batched_tokens=8)
    assert batches(benchmark) == [(0, ((6, 6), (2, 2)), 1), (1, ((7, 9),), 1), (1, ((1, 10),), 1), (2, (), 1)]
    assert times(benchmark, "ttft", "end", "tpot") == [[1.08, 3.18], [4.2, 4.2], [1.04, 1.02]]
    gaps = [1.08, 1.02, 1.02, 1.02]
    found = [figures(benchmark)[f"{name}_itl_ms"] for name in ("mean", "median", "std", "p99")]
    assert found == pytest.approx([np.mean(gaps), np.median(gaps), np.std(gaps), np.percentile(gaps, 99)])


def test_without_chunks_a_prompt_waits_for_a_step_that_holds_it():
    benchmark = served([(0, 6, 1), (0, 6, 1)], max_num_batched_tokens=8, enable_chunked_prefill=False)
    assert times(benchmark, "ttft") == [[1.06, 2.12]]


def test_a_preempted_request_finds_the_pages_that_no_other_has_taken():
    benchmark = served([(0, 4, 7), (0, 4, 7)], pages=4)  # the first takes one of the second's two pages
    assert [chunks for _, chunks, _ in batches(benchmark) if chunks] == [((4, 4), (4, 4)), ((5, 9),)]
    assert figures(benchmark)["recomputed_tokens"] == 4


def test_the_newest_is_preempted_and_computes_its_prompt_and_output_again():
    benchmark = served([(0, 4, 7), (0, 4, 7)], pages=4, enable_prefix_caching=False)
    assert [chunks for _, chunks, _ in batches(benchmark) if chunks] == [((4, 4), (4, 4)), ((9, 9),)]
    assert times(benchmark, "end") == [pytest.approx([1.08 + 4 * 1.02 + 2 * 1.01, 7.18 + 1.09 + 1.01])]
    assert [each.preemptions for each in benchmark.sequences] == [0, 1]


@pytest.mark.parametrize(("is_async", "ttft_ms"), [(False, 0.56 + 1.05), (True, 0.56 + 1.01 + 1.05)])
def test_an_arrival_joins_the_next_step_or_with_async_scheduling_the_one_after(is_async, ttft_ms):
    benchmark = served([(0, 4, 50), (2500, 4, 1)], async_scheduling=is_async)  # steps end at 1.04, 2.05, 3.06
    assert times(benchmark, "ttft")[0][1] == pytest.approx(ttft_ms)


def test_with_drafts_the_last_page_that_matches_is_computed_again():
    prompts = [(0, 10, 1, (7,), 8), (1e4, 10, 1, (7,), 8)]
    assert [served(prompts, drafts=drafts).sequences[1].cached_tokens for drafts in (0, 1)] == [8, 4]


def test_prompts_that_go_first_run_alone_and_hold_up_the_decodes():
    benchmark = served([(0, 4, 4), (1500, 10, 2)], prefills_first=True)
    assert batches(benchmark) == [(0, ((4, 4),), 1), (1, (), 1), (0, ((10, 10),), 1), (2, (), 1), (1, (), 1)]
    assert times(benchmark, "ttft", "end") == [[1.04, 1.65], [5.18, 4.17]]


def test_an_engine_that_reserves_answers_never_preempts():
    tight = {"requests": [(0, 4, 7), (0, 4, 7)], "pages": 4}
    assert [figures(served(**tight, reserved_output_tokens=most))["preemptions"] for most in (0, 100)] == [1, 0]


def test_a_late_token_leaves_once_the_next_step_is_launched():
    def ttft_ms(late):  # its host launches for as long as a step runs
        return times(
            served([(0, 100, 2), (0, 100, 2)], max_num_batched_tokens=100, prefills_first=True, late=late), "ttft"
        )

    assert [ttft_ms(False), ttft_ms(True)] == [[[2.0, 4.0]], [[4.0, 5.02]]]


def test_with_async_scheduling_only_chunks_overlap_in_a_pipeline():
    assert times(served([(0, 300, 1)], lanes=2, max_num_batched_tokens=100, async_scheduling=True), "ttft") == [[4.0]]
    load = {"requests": [(0, 100, 50)] * 2, "lanes": 2, "max_num_batched_tokens": 100}
    together, apart = (
        max(own.decoding for own in served(**load, async_scheduling=on).history.steps) for on in (True, False)
    )
    assert (together, apart) == (2, 1)


def test_a_waiting_request_counts_four_times_when_ranks_are_balanced():
    first, second = [(0, 4, 99), (1e4, 4, 99), (2e4, 4, 99)], [(3e4, 4, 2)] * 3  # two run on rank 0, and one on rank 1
    assert [each.replica for each in served(first + second, ranks=2).sequences] == [0, 1, 0, 1, 0, 1]


def test_a_shared_prefix_is_computed_once_and_is_forgotten_when_its_room_is_needed():
    def cached(pages, **limits):
        prompts = [(0, 10, 1, (7,), 8), (1e4, 12, 1, (8,), 8), (2e4, 10, 1, (7,), 8)]
        return served(prompts, pages=pages, **limits).sequences[2].cached_tokens

    assert [cached(5), cached(4), cached(3), cached(5, enable_prefix_caching=False)] == [8, 4, 0, 0]


def test_sequences_that_share_pages_fit_where_copies_would_not():
    assert times(served([(0, 10, 2, (7,), 8)] * 3, pages=5), "ttft") == [[1.14] * 3]


def test_speculation_gains_the_acceptance_length():
    assert figures(served([(0, 4, 101)], drafts=3, accepted=2.5))["steps"] == 1 + 40


@pytest.mark.parametrize("count", [1, 3, 50])
def test_requests_differ_in_acceptance_and_keep_its_mean(count):
    benchmark = served([(0, 4, 1001)] * count, drafts=3, accepted=2.5, spread=0.4, pages=10**5)
    checked = sum(each.decoding * each.count for each in benchmark.history.steps)
    assert 1000 * count / checked == pytest.approx(2.5, rel=0.003)
    assert len(set(times(benchmark, "end")[0])) > 0.8 * count


def test_uneven_acceptance_breaks_up_the_waves_of_a_closed_loop():
    def later_ttft_ms(spread):
        benchmark = served([(0, 1000, 500)] * 64, 16, drafts=3, accepted=2, spread=spread, pages=10**5)
        return sum(times(benchmark, "ttft")[0][16:]) / 48

    assert later_ttft_ms(0.4) < 15 < 25 < later_ttft_ms(0)  # a prompt alone takes 11 ms


def test_stages_overlap():
    benchmark = served([(0, 300, 1)], lanes=2, max_num_batched_tokens=100)  # three chunks, each 1 ms a stage
    assert times(benchmark, "ttft") == [[4.0]]


@pytest.mark.parametrize(("together", "ends"), [(False, [2.0, 1.1]), (True, [2.0, 2.0])])
def test_ranks_that_share_experts_wait_for_each_other(together, ends):
    assert times(served([(0, 100, 1), (0, 10, 1)], ranks=2, together=together), "end") == [ends]


def test_caches_cross_the_link_one_at_a_time_before_decoding_starts():
    pools = [pool(prefills=True), pool()._replace(name="decode")]
    benchmark = run_benchmark([Request(0, 10, 2)] * 2, pools, HostCosts(), None, lambda tokens: 300 * tokens)
    assert times(benchmark, "ttft", "end") == [[5.21, 8.21], [6.22, 9.22]]  # the decoder makes both tokens


def test_littles_law_holds_in_a_closed_loop():
    generator = random.Random(0)
    found = figures(served([(0, generator.randint(1, 60), generator.randint(1, 40)) for _ in range(800)], 8))
    assert found["request_throughput"] * found["mean_e2el_ms"] / 1000 == pytest.approx(8, rel=0.02)


@pytest.mark.parametrize(("gap_us", "overloaded"), [(1500, True), (4000, False), (0, False)])
def test_a_queue_that_keeps_growing_is_an_overload(gap_us, overloaded):
    benchmark = served([(gap_us * at, 100, 1) for at in range(200)], max_num_batched_tokens=100)  # 2 ms each
    assert is_overloaded(benchmark.pools[0], benchmark) is overloaded


def random_case(seed):
    generator = random.Random(seed)
    requests, now_us = [], 0.0
    for _ in range(30):
        now_us += generator.choice([0, 0, 9000 * generator.random()])
        prefix = tuple(generator.randrange(2) + 2 * block for block in range(generator.randrange(3)))
        requests.append((now_us, generator.randint(1, 30), generator.randint(1, 30), prefix, 8))
    drafts = generator.choice([0, 0, 2])
    options = {"drafts": drafts, "accepted": 1 + drafts * generator.random(), "lanes": generator.choice([1, 1, 2, 3])}
    options |= {"spread": seed % 2 * 0.6}
    options |= {"ranks": generator.choice([1, 2]), "together": generator.random() < 0.5}
    options |= {"max_num_seqs": generator.choice([2, 64]), "max_num_batched_tokens": generator.choice([5, 64])}
    options |= {"async_scheduling": generator.random() < 0.5, "concurrency": generator.choice([None, 5])}
    longest = max(each[1] + each[2] - 1 + drafts for each in requests)
    return requests, options | {"pages": -(-longest // PAGE) + generator.choice([0, 3, 200])}


def test_every_request_ends_with_its_tokens_however_tight_the_cache():
    preemptions = 0
    for seed in range(80):
        requests, options = random_case(seed)
        benchmark = served(requests, **options)
        assert [each.produced for each in benchmark.sequences] == [each[2] for each in requests]
        preemptions += (found := figures(benchmark))["preemptions"]
        if not options["drafts"]:  # every gap between two tokens is counted once
            decoding_ms = sum(each.last_token_us - each.first_token_us for each in benchmark.sequences) / 1000
            assert found["mean_itl_ms"] * sum(each[2] - 1 for each in requests) == pytest.approx(decoding_ms)
    assert preemptions > 100


@pytest.mark.parametrize("lanes", [2, 4])
def test_joined_steps_in_a_pipeline_give_the_mean_times_of_single_ones(monkeypatch, lanes):
    generator = random.Random(lanes)
    requests = [(at * 9000 * generator.uniform(0.99, 1), 50, generator.randint(20, 120)) for at in range(40)]
    joined = served(requests, lanes=lanes, cached_us=0.37)
    monkeypatch.setattr(replica.Replica, "_only_decodes", lambda *_: False)
    single = served(requests, lanes=lanes, cached_us=0.37)
    assert len(joined.history.steps) < len(single.history.steps) / 1.5
    assert figures(joined)["mean_tpot_ms"] == pytest.approx(figures(single)["mean_tpot_ms"], rel=0.02)


def test_joined_steps_give_the_times_of_single_ones(monkeypatch):
    cases = [(requests, own | {"lanes": 1, "accepted": 1}) for requests, own in map(random_case, range(130))]
    joined = [served(requests, cached_us=0.37, **options) for requests, options in cases]
    assert sum(each.count > 1 for benchmark in joined for each in benchmark.history.steps) > 500
    monkeypatch.setattr(replica.Replica, "_only_decodes", lambda *_: False)
    for benchmark, (requests, options) in zip(joined, cases):
        ends = times(served(requests, cached_us=0.37, **options), "end")[0]
        assert times(benchmark, "end")[0] == pytest.approx(ends, rel=5e-4)
