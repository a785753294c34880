"""Timings worked out on paper, on a chip with round numbers: a cycle is a nanosecond, and a GB/s a byte a cycle."""

import pytest
import simpy
from msgspec.structs import replace

from compiler.errors import LimitError
from compiler.ir.program import (
    Access,
    Blocks,
    Buffer,
    Compute,
    Engine,
    Loop,
    Memory,
    Part,
    Phase,
    Pipe,
    TileProgram,
    Transfer,
    Unit,
)
from compiler.target import load_chip
from compiler.target.chip import Timing
from compiler.timing.bandwidth import DRAM, L2
from compiler.timing.l2 import Span
from npusim.device import Cluster, Deadlock, Device, KernelTimer
from npusim.device.fabric import Fabric, Flow, share
from npusim.device.jobs import CopyJob, KernelJob, RecordJob, WaitJob
from npusim.host.host import Host

FREE = ("cube_start_us", "core_start_us", "kernel_gap_us", "dram_turnaround_share", "dram_burst_bytes", "burst_cycles")
TIMING = replace(
    Timing(),
    **dict.fromkeys((*FREE, "miss_latency_cycles", "transfer_issue_cycles"), 0.0),
    **dict.fromkeys(("dram_efficiency", "vector_port_efficiency", "store_port_efficiency", "unary_cycles"), 1.0),
    core_dram_gb_s=1e9,
    kernel_start_us=1.0,
    event_wait_us=2.0,
    load_latency_cycles=100.0,
    store_latency_cycles=50.0,
)
SIZES = {"clock_mhz": 1000, "dram.bandwidth_gb_s": 128, "cores.cube": 1, "cores.vector": 2}
CHIP = replace(load_chip("910B2", SIZES | {"dma.pcie_gb_s": 10, "dma.pcie_latency_us": 2}), timing=TIMING)
TILE = 12800  # 100 cycles through a port of 128 bytes a cycle


@pytest.fixture(params=["fast", "exact"])
def device(request):
    return alone(request.param)


def alone(fidelity):
    """A device whose `drain()` steps its environment until every stream is empty."""
    cluster = Cluster(simpy.Environment(), CHIP, fidelity=fidelity)
    (device,) = cluster.devices
    device.drain = lambda: cluster.run(Host(device).drain())
    return device


def job(tiles=1, cores=1, slots=2, repeats=300, tile=TILE, base=0):
    body = (
        Transfer(Pipe.MTE2, (Part(0, tile, tile),), fills=("in",)),
        Compute(Pipe.VECTOR, ((Unit.UNARY_REPEAT, repeats),), fills=("out",), uses=("in",)),
        Transfer(Pipe.MTE3, (Part(1, tile, tile),), uses=("out",)),
    )
    buffers = (Buffer("in", Memory.UB, tile, slots), Buffer("out", Memory.UB, tile, slots))
    nbytes = tile * tiles * cores
    phase = Phase(Engine.AI_VECTOR_CORE, buffers, (Blocks(cores, (Loop(tiles, body),)),))
    program = TileProgram((phase,), (Access(nbytes), Access(written_bytes=nbytes)))
    return KernelJob("kernel", program, (Span(base, nbytes), Span(base + nbytes, nbytes)))


def cycles(device, *jobs):
    """Each job on a stream of its own; the cycles at which they end."""
    records = [device.submit(stream, one) for stream, one in enumerate(jobs)]
    device.drain()
    return [round(1000 * record.end_us, 3) for record in records]


def test_one_tile(device):
    assert cycles(device, job()) == [1000 + (100 + 100) + 300 + (100 + 50)]


def test_two_cores_share_dram(device):
    # Both loads miss and get half of DRAM each. The stores stay in L2.
    assert cycles(device, job(cores=2)) == [1000 + (200 + 100) + 300 + (100 + 50)]


def test_a_second_run_hits_l2(device):
    device.warm([job(cores=2)])
    assert cycles(device, job(cores=2)) == [1000 + (100 + 100) + 300 + (100 + 50)]
    assert device.timeline.tasks[0].stats.dram_bytes == 0


@pytest.mark.parametrize("tiles", [2, 7, 500])
def test_double_buffering_hides_the_transfers(device, tiles):
    assert cycles(device, job(tiles)) == [1000 + 200 + tiles * 300 + 150]


@pytest.mark.parametrize("tiles", [2, 7, 500])
def test_one_buffer_exposes_each_load(device, tiles):
    # The next load starts when the Vector unit lets go of the buffer; only the store overlaps with it.
    assert cycles(device, job(tiles, slots=1)) == [1000 + tiles * (200 + 300) + 150]


def test_latency_is_paid_once_when_loads_follow_each_other(device):
    # With four slots MTE2 never waits, so 50 loads take 100 cycles each.
    assert cycles(device, job(50, slots=4, repeats=10)) == [1000 + 50 * 100 + 100 + 10 + 150]


def test_two_flows_share_dram_until_the_shorter_ends():
    # 64 bytes a cycle each for 200 cycles; the longer then has DRAM to itself for its other 200.
    ends = cycles(alone("exact"), job(repeats=1), job(repeats=1, tile=3 * TILE, base=2**20))
    assert ends == [1000 + 200 + 100 + 1 + 150, 1000 + 400 + 100 + 1 + 350]


def test_kernels_on_two_streams_slow_each_other(device):
    first, second = cycles(device, *(job(400, slots=4, repeats=1, base=base) for base in (0, 2**26)))
    assert first == second == pytest.approx(1000 + 2 * 400 * 100, rel=0.005)


def test_a_kernel_waits_for_cores(device):
    assert cycles(device, job(cores=2), job(base=2**20)) == [1750, 1750 + 1650]
    assert device.timeline.tasks[1].released_by == 0


def test_copies_share_the_link_in_one_direction_only(device):
    up = [CopyJob("up", None, Span(address, 10_000)) for address in (0, 2**20)]
    assert cycles(device, *up, CopyJob("down", Span(2**21, 10_000), None)) == [4000, 4000, 3000]


def test_an_event_orders_two_streams(device):
    device.submit(1, WaitJob(7))
    second = device.submit(1, job(base=2**20))
    device.submit(0, job())
    device.submit(0, RecordJob(7))
    device.drain()
    assert second.start_us == pytest.approx(1.65 + 2)


def test_a_wait_that_is_never_recorded_is_reported(device):
    wait = device.submit(3, WaitJob(1))
    with pytest.raises(Deadlock, match="stream 3") as raised:
        device.drain()
    assert raised.value.tasks == (wait,)


def test_causes_add_up_to_the_duration(device):
    (end,) = cycles(device, job(40, cores=2))
    stats = device.timeline.tasks[0].stats
    assert sum(stats.causes_us.values()) == pytest.approx(end / 1000)
    assert stats.bound == "vector"
    assert stats.pipe_us[Pipe.VECTOR] == pytest.approx(40 * 0.3)


def test_exact_refuses_too_many_instructions_at_once():
    with pytest.raises(LimitError, match="--fidelity fast"):
        alone("exact").submit(0, job(10**7))


def test_a_flow_at_its_own_limit_leaves_the_rest_to_others():
    slow, fast, cached = (
        Flow(1, limit, usage, 1, print)
        for limit, usage in ((10.0, ((DRAM, 1), (L2, 1))), (500.0, ((DRAM, 1), (L2, 1))), (500.0, ((L2, 1),)))
    )
    share([slow, fast, cached], (300.0, 100.0, 1.0, 1.0))
    assert (slow.rate, fast.rate, cached.rate) == (10, 90, 200)


def test_two_devices_run_in_one_environment_and_share_the_timer():
    env, timer = simpy.Environment(), KernelTimer()
    devices = [Device(env, CHIP, Fabric(env, CHIP), timer=timer) for _ in range(2)]

    def host(device, delay_us):
        yield from Host(device).work("think", delay_us)
        device.submit(0, job(cores=2))

    for device, delay_us in zip(devices, (0, 1)):
        env.process(host(device, delay_us))
    env.run()
    assert [device.timeline.tasks[0].end_us for device in devices] == pytest.approx([1.75, 2.75])
    assert timer.rehearsals == 1

    later = Cluster(simpy.Environment(), CHIP, timer=timer)
    later.devices[0].submit(0, job(cores=2))
    later.env.run()
    assert (later.env.now, timer.rehearsals) == (pytest.approx(1.75), 1)
