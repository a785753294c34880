"""The search against grids of plain serving runs."""

import random
from itertools import product

import pytest

import npusim
from npusim.serving.deployment import Deployment
from npusim.serving.figures import request_times_ms
from npusim.serving.keywords import split_keywords
from npusim.serving.load import requests_of
from npusim.serving.room import checked_room
from npusim.serving.search.bounds import Floor
from npusim.serving.search.limits import Limits
from npusim.serving.search.loads import longer_load
from npusim.serving.search.verdicts import strains_of
from workloads.llm import layouts_of, load_decoder

SLOW = {"dram.bandwidth_gb_s": 2, "l2.size_bytes": "1MiB"}
"""On this chip a tiny model is bound by its weights, as a large one is on a real chip."""


def random_load(generator, rate):
    load = {
        "random_input_len": generator.choice((48, 200, 700)),
        "random_output_len": generator.choice((2, 12, 40)),
        "random_range_ratio": generator.choice((0, 0.4)),
        "num_prompts": 40,
    }
    kind = generator.choice(({"max_concurrency": generator.choice((2, 8, 20))}, {}, {"request_rate": rate}))
    return load | kind


def run(model, **keywords):
    deployment = Deployment.of(model, *split_keywords(keywords))
    requests = requests_of(deployment.serving)
    return deployment, requests, deployment.run(requests)


def holds(deployment, benchmark, limits):
    return max(strains_of(deployment, benchmark, benchmark.pools, request_times_ms(benchmark), limits).values()) <= 1


def mean_latency(benchmark):
    return request_times_ms(benchmark)["e2el"].mean()


def limits_around(benchmark, factor, percentile=None):
    times, judge = request_times_ms(benchmark), Limits(1, 1, percentile).judged
    return {f"{metric}_ms": factor * judge(times[metric]) for metric in ("ttft", "tpot")} | {"percentile": percentile}


def check_bounds(model, generator, rate, **common):
    """Returns whether the random server held the limits that were drawn around its own figures."""
    layout = generator.choice(layouts_of(load_decoder(model), generator.choice((1, 2, 4))))
    keywords = layout.of_decoder | random_load(generator, rate) | common
    keywords |= {
        "replicas": generator.choice((1, 1, 3)),
        "engine": generator.choice(("vllm-ascend", "sglang", "ideal")),
    }
    keywords |= {"num_speculative_tokens": generator.choice((0, 0, 2)), "async_scheduling": generator.random() < 0.7}
    batch = {
        "max_num_seqs": generator.choice((2, 8, 256)),
        "max_num_batched_tokens": generator.choice((256, 2048, 8192)),
    }
    deployment, requests, benchmark = run(model, **keywords, **batch)
    asked = limits_around(benchmark, 1.001, generator.choice((None, None, 50, 99)))
    limits = Limits(**asked | generator.choice(({}, {}, {"ttft_ms": None}, {"tpot_ms": None})))
    longer = longer_load(deployment.serving, requests)
    if not holds(deployment, benchmark, limits) or (longer and not holds(deployment, deployment.run(longer), limits)):
        return False
    unlimited = Deployment.of(model, *split_keywords(keywords))
    floor = Floor(unlimited, requests, limits)
    assert not (floor.of_one_request() or floor.of_the_load(checked_room(unlimited, requests))), (
        keywords,
        batch,
        limits,
    )
    return True


def test_no_bound_drops_a_server_that_holds(tiny, tiny_experts):
    generator = random.Random(1)
    held = [check_bounds(model, generator, 20, overrides=SLOW) for model in (tiny, tiny_experts) for _ in range(20)]
    assert sum(held) >= 20


@pytest.mark.parametrize("seed", range(4))
def test_a_grid_finds_nothing_smaller_and_looser_limits_nothing_larger(tiny, tiny_experts, seed):
    generator, model = random.Random(seed), (tiny, tiny_experts)[seed % 2]
    load = {"random_input_len": generator.choice((100, 300)), "random_output_len": 12, "num_prompts": 32}
    load |= {"max_concurrency": generator.choice((8, 16)), "overrides": SLOW}
    decoder = load_decoder(model)
    servers = [
        layout.of_decoder | {"replicas": replicas}
        for chips, replicas in ((1, 1), (2, 1), (3, 1), (1, 2), (1, 3))
        for layout in layouts_of(decoder, chips)
        if replicas == 1 or decoder.has_experts
    ]
    servers += [{"prefill_dp": first, "dp": second} for first, second in ((1, 1), (1, 2), (2, 1))]
    batches = [{"max_num_seqs": seqs, "max_num_batched_tokens": tokens} for seqs in (4, 256) for tokens in (512, 2048)]
    grid = [run(model, **load, **own, **batch)[::2] for own, batch in product(servers, batches)]
    answers = set()
    quickest = {own.chips: (own, each) for own, each in sorted(grid, key=lambda own: -mean_latency(own[1]))}
    for _, reference in (*quickest.values(), *generator.sample(grid, 3)):
        chips = []
        for factor in (1.02, 1.3):
            limits = limits_around(reference, factor)
            fewest = min(own.chips for own, benchmark in grid if holds(own, benchmark, Limits(**limits)))
            chips.append(npusim.capacity(model, max_chips=3, **limits, **load).best["chips"])
            assert chips[-1] <= fewest
        assert chips[1] <= chips[0]
        answers.update(chips)
    assert len(answers) > 1
