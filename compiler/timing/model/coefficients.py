"""What calibration fits. The defaults are an uncalibrated chip: nominal rates, and round guesses for overheads."""

from typing import Annotated

from msgspec import Meta, Struct

Factor = Annotated[float, Meta(ge=0, le=1e9)]
Sharpness = Annotated[float, Meta(ge=1, le=16)]


class Coefficients(Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    """Most names without a unit multiply a time at the chip's nominal rate, so 2 means half of that rate."""

    launch_us: Factor = 2.0
    cube_launch_us: Factor = 0.5
    core_launch_us: Factor = 0.01
    setup_us: Factor = 0.2
    core_setup_us: Factor = 0.01
    aicpu_launch_us: Factor = 50.0
    gap_us: Factor = 1.0
    event_us: Factor = 1.0
    barrier_us: Factor = 1.0
    flag_cycles: Factor = 100.0

    cube: Factor = 1.0
    cube_issue_cycles: Factor = 10.0
    feed: Factor = 1.0
    im2col: Factor = 1.0
    feed_issue_cycles: Factor = 10.0
    drain: Factor = 1.0

    unary: Factor = 1.0
    binary: Factor = 1.0
    exp: Factor = 2.0
    divide: Factor = 2.0
    reduce: Factor = 4.0
    shuffle: Factor = 1.0
    gather: Factor = 8.0
    window: Factor = 1.0
    sort: Factor = 16.0
    vector_issue_cycles: Factor = 10.0
    scalar_cycles: Factor = 4.0
    aicpu_operation_ns: Factor = 1.0

    l1_port: Factor = 1.0
    ub_port: Factor = 1.0
    store_port: Factor = 1.0
    burst_cycles: Factor = 1.0
    unaligned_burst_cycles: Factor = 1.0
    transfer_issue_cycles: Factor = 10.0
    cores_to_fill_dram: Factor = 4.0
    load_latency_cycles: Factor = 100.0
    miss_latency_cycles: Factor = 100.0
    store_latency_cycles: Factor = 100.0
    l2: Factor = 1.0
    l2_loads: Factor = 1.0
    l2_stores: Factor = 1.0
    dram: Factor = 1.0
    dram_burst_bytes: Factor = 8.0
    turnaround: Factor = 0.1
    write_back: Factor = 1.0

    round_trip: Factor = 0.2
    """How much overlap is lost where the Cube waits for results to come back from the Vector unit."""
    chain: Factor = 0.2
    """The same, where it waits for an earlier product's results in L1."""
    overlap: Sharpness = 8.0
    """How fully the stages of a pipeline overlap: 1 adds their times, and 16 takes little more than the longest."""
    sharing: Sharpness = 8.0
    """The same, between a core's own port and the bandwidth that all cores share."""
