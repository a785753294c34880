"""Collectives against times worked out by hand, on systems with round figures."""

import random

import pytest
import simpy
from msgspec.structs import replace

from compiler.errors import PlanError
from compiler.target import load_chip
from compiler.target.system import Hccl, Link, System
from compiler.target.systems import load_system, system_presets
from compiler.timing.collectives import KINDS, Collective, estimate_us, lower
from npusim.device import Cluster, Deadlock
from npusim.device.jobs import CollectiveJob
from npusim.host.host import Host
from tests.device.test_by_hand import CHIP as SMALL_CHIP
from tests.device.test_by_hand import job as kernel

CHIP = load_chip("910B2", {"timing.kernel_gap_us": 0, "dma.device_gb_s": 500, "l2.size_bytes": 2e8})
MB = 10**6  # 100 us on a link of 10 GB/s, and 2 us for a copy in memory
LINK = Link(gb_s=10, efficiency=1, latency_us=1, vector_core_gb_s=5)
HCCL = Hccl(start_us=5, step_us=2, queue_us=0, vector_start_us=1, vector_core_us=0.5, alignment_bytes=1)
MESH = System("mesh", 8, LINK, replace(LINK, gb_s=5, latency_us=8), mesh=True, hccl=HCCL)
SWITCH = replace(MESH, mesh=False)


def with_hccl(system, **changes):
    return replace(system, hccl=replace(system.hccl, **changes))


def run(system, jobs_of, classes, fidelity="fast", chip=CHIP):
    """`jobs_of(rank)` lists (delay before it, stream, job). Returns each simulated rank's records."""
    cluster = Cluster(simpy.Environment(), chip, system, classes, fidelity)

    def program(host):
        for delay_us, stream, job in jobs_of(host.device.rank):
            yield from host.work("think", delay_us)
            host.device.submit(stream, CollectiveJob("collective", job) if isinstance(job, Collective) else job)
        yield from host.drain()

    cluster.run(*(program(Host(device)) for device in cluster.devices))
    return {device.rank: device.timeline.tasks for device in cluster.devices}


def each_alone(ranks):
    return [[rank] for rank in range(ranks)]


def time_us(system, kind, ranks, nbytes, fidelity):
    collective = Collective(kind, tuple(range(ranks)), nbytes)
    classes = each_alone(ranks) if fidelity == "exact" else [range(ranks)]
    (record,) = run(system, lambda _: [(0, 0, collective)], classes, fidelity)[0]
    return record.end_us - record.start_us


@pytest.mark.parametrize("fidelity", ["fast", "exact"])
@pytest.mark.parametrize(
    ("system", "kind", "ranks", "nbytes", "expected_us"),
    [
        (MESH, "all_reduce", 8, 8 * MB, 5 + 2 * (3 + 100)),
        (MESH, "all_reduce", 2, 8 * MB, 5 + 2 * (3 + 400)),  # one link of the seven
        (MESH, "all_reduce", 4, MB // 10, 5 + 3 + 10),  # one shot
        (MESH, "all_gather", 4, 8 * MB, 5 + 3 + 200),
        (MESH, "all_to_all", 8, 8 * MB, 5 + 16 + 3 + (3 + 100)),
        (MESH, "broadcast", 4, 4 * MB, 5 + 2 * (3 + 100)),
        (SWITCH, "all_reduce", 8, 8 * MB, 5 + 14 * (3 + 100)),
        (SWITCH, "reduce_scatter", 3, 6 * MB, 5 + 2 * (3 + 200)),
        (SWITCH, "all_to_all", 8, 8 * MB, 5 + 16 + 3 + (3 + 700)),  # the peers share one port
        (SWITCH, "all_reduce", 8, MB // 10, 5 + 3 * (3 + 10)),  # recursive doubling
        (with_hccl(SWITCH, halving_bytes=MB), "all_gather", 8, 8 * MB, 5 + 3 * 3 + 100 + 200 + 400),
        (with_hccl(SWITCH, halving_bytes=MB), "all_gather", 6, 6 * MB, 5 + 3 * 3 + 300 + 100 + 100),
        (MESH, "all_reduce", 16, 8 * MB, 5 + 2 * (3 + 100) + 2 * (10 + 100)),  # inside, across, inside
        (MESH, "reduce_scatter", 16, 32 * MB, 5 + (3 + 200) + (10 + 400)),  # the second half of the mesh is hidden
        (MESH, "all_to_all", 16, 16 * MB, 5 + 32 + 3 + (3 + 100) + 8 * (10 + 200)),  # pairwise between servers
        (with_hccl(MESH, vector=True), "all_gather", 4, 4 * MB, 1 + (1 + 4 * 0.5) + 200),  # a core for each peer
        (with_hccl(MESH, vector=True), "all_to_all", 2, 48 * MB, 1 + (1 + 8 * 0.5) + 2400),
        (with_hccl(MESH, vector=True), "all_to_all", 2, 60 * MB, 1 + 20 + (1 + 8 * 0.5) + 3000),  # 10 MB outgrow L2
        (with_hccl(SWITCH, aicpu=True), "all_gather", 4, 4000, 70 + 3 * 10),  # the AICPU sets the pace
        (with_hccl(SWITCH, aicpu=True), "all_gather", 4, 4 * MB, 5 + 3 * (3 + 100)),  # the link does
    ],
)
def test_by_hand(system, kind, ranks, nbytes, expected_us, fidelity):
    assert time_us(system, kind, ranks, nbytes, fidelity) == pytest.approx(expected_us)
    assert estimate_us(Collective(kind, tuple(range(ranks)), nbytes), system, CHIP) == pytest.approx(expected_us)


def test_the_aicpu_works_ahead_on_one_collective_after_another():
    small, large = (Collective("all_gather", (0, 1, 2, 3), nbytes) for nbytes in (4000, 4 * MB))
    jobs = [(0, 0, own) for own in (large, small, small, small)]
    records = run(with_hccl(SWITCH, aicpu=True), lambda rank: jobs, each_alone(4))[0]
    large_us, small_us, writing_us = 5 + 3 * (3 + 100), 5 + 3 * (3 + 0.1), 70 + 3 * 10
    ends_us = [large_us, large_us + small_us, large_us + 2 * small_us, 4 * writing_us]
    assert [own.end_us for own in records] == pytest.approx(ends_us)


def test_every_rank_waits_for_the_slowest():
    collective = Collective("all_gather", (0, 1, 2), 3 * MB)
    records = run(MESH, lambda rank: [(50 * (rank == 1), 0, collective)], each_alone(3))
    assert [own[0].end_us for own in records.values()] == pytest.approx([50 + 108] * 3)
    assert [own[0].collective.waited_for for own in records.values()] == [(1, 0), None, (1, 0)]


def test_a_stand_in_outside_the_group_is_waited_for():
    def jobs(rank):
        return [(70 * (rank == 0), 0, Collective("all_gather", (0, 1) if rank == 0 else (2, 3), 2 * MB))]

    assert run(MESH, jobs, [[0, 1, 2], [3]])[3][0].end_us == pytest.approx(70 + 108)


def test_uneven_shares_take_as_long_as_the_largest():
    sent = [(0, MB, 3 * MB), (MB, 0, MB), (0, 0, 0)]

    def jobs(rank):
        received = tuple(row[rank] for row in sent)
        return [(0, 0, Collective("all_to_all", (0, 1, 2), sum(sent[rank]), sent[rank], received))]

    assert [own[0].end_us for own in run(MESH, jobs, each_alone(3)).values()] == pytest.approx(
        [5 + 8 + 3 + (3 + 300)] * 3
    )


def test_a_middle_stage_receives_and_then_sends():
    def jobs(rank):
        steps = [("receive", (rank - 2, rank))] * (rank > 0) + [("send", (rank, rank + 2))] * (rank < 4)
        return [(0, 0, Collective(kind, group, MB)) for kind, group in steps]

    assert run(MESH, jobs, [[0, 1], [2, 3], [4, 5]])[4][0].end_us == pytest.approx(2 * 108)


@pytest.mark.parametrize(("system", "other", "expected_us"), [(MESH, 2, 108), (MESH, 1, 208), (SWITCH, 2, 208)])
def test_two_collectives_share_only_the_links_that_both_use(system, other, expected_us):
    both = [Collective("all_gather", (0, peer), 2 * MB) for peer in (1, other)]
    records = run(system, lambda rank: [(0, *x) for x in enumerate(both) if rank in x[1].group], each_alone(3))
    assert [record.end_us for record in records[0]] == pytest.approx([expected_us] * 2)


def test_a_collective_and_a_kernel_overlap_and_share_dram():
    def end_us(*jobs):
        return run(MESH, lambda _: [(0, *x) for x in enumerate(jobs)], [range(2)], chip=SMALL_CHIP)[0][0].end_us

    load, collective = kernel(2000, slots=4, repeats=1), Collective("all_gather", (0, 1), 4 * MB)
    assert end_us(load) * 1.15 < end_us(load, collective) < end_us(load) + end_us(collective)


def test_a_collective_on_vector_cores_keeps_them_from_kernels():
    jobs = [(0, 0, Collective("all_gather", (0, 1), 2 * MB)), (1, 1, kernel())]
    for vector in (False, True):
        first, second = run(with_hccl(MESH, vector=vector), lambda _: jobs, [range(2)], chip=SMALL_CHIP)[0]
        assert second.start_us == pytest.approx(first.end_us if vector else 1)


def test_collectives_in_different_orders_are_reported():
    pair = [Collective(kind, (0, 1), MB) for kind in ("all_reduce", "all_gather")]
    with pytest.raises(Deadlock, match=r"rank 1 is stuck.*same order"):
        run(MESH, lambda rank: [(0, 0, pair[rank]), (0, 0, pair[1 - rank])], each_alone(2))


def test_a_rank_that_does_not_run_is_named():
    with pytest.raises(PlanError, match="rank 2 does not run"):
        run(MESH, lambda _: [(0, 0, Collective("all_reduce", (0, 1, 2), MB))], each_alone(2))


@pytest.mark.parametrize("seed", range(60))
def test_any_collective_obeys_its_links_and_agrees_with_its_estimate(seed):
    chance = random.Random(seed)
    system = load_system(chance.choice(list(system_presets())), CHIP)
    kind, ranks = chance.choice([kind for kind in KINDS if kind not in ("send", "receive")]), chance.randint(2, 20)
    collective = Collective(kind, tuple(range(ranks)), ranks * 512 * 2 ** chance.randrange(16))
    fast, exact = (time_us(system, kind, ranks, collective.nbytes, fidelity) for fidelity in ("fast", "exact"))
    slowest_us = max(estimate_us(collective, system, CHIP, rank) for rank in range(ranks))
    assert exact == pytest.approx(slowest_us, rel=0.05)
    assert fast == pytest.approx(estimate_us(collective, system, CHIP), rel=0.05)
    needed = collective.nbytes * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)
    assert max(lower(collective, system, CHIP, rank).link_bytes for rank in range(ranks)) >= 0.999 * needed
    all_links_gb_s = system.package.gb_s + system.network.gb_s + system.server.gb_s * (7 if system.mesh else 1)
    assert exact > needed / all_links_gb_s / 1000


def test_a_collective_starts_one_gap_after_the_task_before_it():
    chip = replace(CHIP, timing=replace(CHIP.timing, kernel_gap_us=3))
    collective = Collective("all_gather", (0, 1), 2 * MB)
    records = run(MESH, lambda rank: [(0, 0, collective), (0, 0, collective)], [[0, 1]], chip=chip)[0]
    assert records[0].start_us == 3
    assert records[1].start_us - records[0].end_us == pytest.approx(3)
