"""The chip as frozen, validated data. Names carry units; GB/s are decimal.

Sizes, features and nominal rates come from documents. Every fitted parameter lives in `Chip.timing`, or, if it only
describes how kernels are measured, in `Chip.measurement`.
"""

from typing import Annotated

from msgspec import Meta, Struct

from compiler.ir.dtype import DType

Count = Annotated[int, Meta(ge=1, le=4096)]
Bytes = Annotated[int, Meta(ge=1, le=2**56)]
Rate = Annotated[float, Meta(ge=1e-6, le=1e12)]
Cost = Annotated[float, Meta(ge=0, le=1e12)]
Share = Annotated[float, Meta(ge=1e-3, le=2)]

L2_SOFT_EDGE = 0.15
"""A set-associative cache starts to lose lines this far below its capacity, and keeps some this far above."""


class Section(Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    pass


class Cores(Section, frozen=True):
    cube: Count
    """Cube cores of a split chip; combined cores of a coupled one."""
    vector: Annotated[int, Meta(ge=0, le=4096)]
    """Vector-only cores. On a coupled chip, vector kernels use the combined cores as well."""
    aicpu: Count
    split: bool


class Core(Section, frozen=True):
    l0a_bytes: Bytes
    l0b_bytes: Bytes
    l0c_bytes: Bytes
    l1_bytes: Bytes
    ub_bytes: Bytes
    l0a_bytes_per_cycle: Rate
    l0b_bytes_per_cycle: Rate
    l0c_elements_per_cycle: Rate
    vector_bytes_per_cycle: Rate
    cube_port_bytes_per_cycle: Rate
    vector_port_bytes_per_cycle: Rate
    store_port_bytes_per_cycle: Rate


class Cube(Section, frozen=True):
    """The array multiplies `rows` x K by K x `columns` in a cycle. How tensors are stored does not depend on it."""

    rows: Count = 16
    columns: Count = 16
    weight_stationary: bool = False
    """It holds K x `columns` weights, which shift in one row a cycle, while the other operand's rows stream past."""


class CubeDepth(Section, frozen=True):
    """K for each dtype; 0 where the array lacks it."""

    fp16: Count = 16
    bf16: Annotated[int, Meta(ge=0)] = 0
    fp32: Annotated[int, Meta(ge=0)] = 0
    hf32: Annotated[int, Meta(ge=0)] = 0
    int8: Annotated[int, Meta(ge=0)] = 0
    int4: Annotated[int, Meta(ge=0)] = 0
    fp8: Annotated[int, Meta(ge=0)] = 0


class Features(Section, frozen=True):
    fixpipe: bool
    """Results leave L0C through FixPipe, straight to global memory."""
    l0c_to_ub: bool
    """Results can reach the Vector unit without a trip through global memory."""
    nd_to_nz: bool
    """Matmul reads and writes ND, converting in flight."""
    ub_fusion: bool
    flash_attention: bool
    vector_bf16: bool
    """The Vector unit does bf16 arithmetic without widening."""
    l2_fusion: bool = False
    """The compiler runs a large batch in slices, so that activations stay in L2."""
    register_vector: bool = False
    """The Vector unit works on registers: it takes 64-bit and unaligned data, and keeps row statistics to itself."""
    fp32_exp: bool = True
    """Its exponential and division are good to fp32. If not, kernels refine them with more instructions."""
    decoder_attention: bool = False
    """Without `flash_attention`, serving engines still have fused kernels for a language model's attention."""
    channel_blocks: bool = True
    """Convolutions and pools need NC1HWC0. If not, they take tensors as they are."""
    row_passes: bool = False
    """No kernel keeps a row while it finds its statistics, so a norm or a softmax passes over memory for each."""
    keeps_fp32: bool = False
    """Unless a precision is asked for, the compiler leaves a model's dtypes as they are."""


class Library(Section, frozen=True):
    """Ways in which CANN's kernels differ between generations of chips, apart from what the hardware dictates."""

    staged_attention: bool = False
    """Attention builds a mask for each block on the diagonal, and gathers a paged cache with copies of its own."""
    streamed_weights: bool = False
    """The quantised and grouped products of serving engines read their weights past L2."""
    vector_gather: bool = False
    """GatherElements has a Vector kernel."""
    padded_moves: bool = False
    """A move can pad a row to whole blocks, so unaligned rows need no scalar work."""
    scalar_filter_offsets: bool = False
    """Converting a filter's format, the scalar unit works out each block's place in the window."""
    small_conversions: bool = False
    """A small conversion of formats takes few cores. Without it, the smallest starts them all."""
    core_per_row: bool = False
    """A reduction gives each row a core, however short it is."""
    direct_resize: bool = False
    """A linear resize by a scale factor works on plain tensors, and not in channel blocks."""
    newton_sigmoid: bool = False
    """A sigmoid refines its quotient by a Newton step, even where `features.fp32_exp` holds."""


class L2(Section, frozen=True):
    """The memory that all cores share on the chip."""

    size_bytes: Annotated[int, Meta(ge=0, le=2**56)]
    """0 for none."""
    bandwidth_gb_s: Rate
    scratchpad: bool = False
    """It is no cache: it holds the activations that the compiler places there, and nothing else."""


class Dram(Section, frozen=True):
    size_bytes: Bytes
    usable_bytes: Bytes
    bandwidth_gb_s: Rate


class Host(Section, frozen=True):
    graph_launch_us: Cost = 20.0
    kernel_launch_us: Cost = 12.0
    copy_launch_us: Cost = 4.3
    event_us: Cost = 4.5
    tiling_us: Cost = 5.0
    synchronize_us: Cost = 4.8
    memcpy_gb_s: Rate = 20.0


class Dma(Section, frozen=True):
    engines: Count = 2
    """Copy engines for each direction of PCIe, and as many for copies on the device."""
    pcie_gb_s: Rate = 23.0
    pageable_gb_s: Rate = 13.0
    pcie_latency_us: Cost = 2.2
    device_gb_s: Rate = 500.0
    device_latency_us: Cost = 0.6


class Timing(Section, frozen=True):
    """Physical parameters that calibration may fit. Defaults are documented figures, or estimates."""

    kernel_start_us: Cost = 1.0
    """Of any kernel. It takes the next if it uses the Cube, and `core_start_us` for each core."""
    cube_start_us: Cost = 1.0
    core_start_us: Cost = 0.04
    setup_us: Cost = 0.5
    """Fetching a kernel's code and tiling data: once, for each core, and if mixed. Each goes by its `Setup`."""
    setup_core_us: Cost = 0.02
    mixed_setup_us: Cost = 0.0
    kernel_gap_us: Cost = 0.5
    """From one kernel's end to the next one's start."""
    graph_start_us: Cost = 0.0
    """The extra time of the first launches after the device was idle, spread over 15 gaps."""
    event_wait_us: Cost = 1.0
    """Waking a stream."""
    barrier_us: Cost = 1.5
    dram_efficiency: Share = 0.85
    """The share of the rated bandwidth that can be sustained."""
    dram_turnaround_share: Cost = 0.2
    """DRAM's time lost where reads and writes alternate, as a share of the lesser of the two."""
    dram_burst_bytes: Cost = 32.0
    """DRAM's time lost at each burst."""
    l2_efficiency: Share = 1.0
    l2_usable_share: Share = 1.0
    """The share of L2 that holds tensors."""
    l2_bank_period_bytes: Bytes = 32768
    """Rows that lie a multiple of this apart fall in one bank, and load more slowly."""
    load_latency_cycles: Cost = 200.0
    """From a load's last byte until it can be used. A miss adds the next."""
    miss_latency_cycles: Cost = 150.0
    store_latency_cycles: Cost = 130.0
    cube_port_efficiency: Share = 0.5
    """The share of its port's width that a core sustains into L1; the next two, into UB and outwards."""
    vector_port_efficiency: Share = 0.75
    store_port_efficiency: Share = 0.75
    core_dram_gb_s: Rate = 80.0
    """The most that one core draws from DRAM, with the misses that it can have in flight."""
    burst_cycles: Cost = 2.0
    """For each burst of a transfer. One that starts inside a 32-byte block adds the next."""
    unaligned_burst_cycles: Cost = 4.0
    transfer_issue_cycles: Cost = 21.0
    cube_cycles_per_step: Rate = 1.0
    cube_issue_cycles: Cost = 10.0
    mte1_efficiency: Share = 1.0
    mte1_issue_cycles: Cost = 28.0
    im2col_efficiency: Share = 1.0
    pixel_cycles: Rate = 1.0
    """Converting one 8-bit pixel, with AIPP."""
    vector_issue_cycles: Cost = 24.0
    unary_cycles: Rate = 1.0
    """From here to `sort_cycles`, for one repeat of that kind of Vector instruction. A division is an `exp`."""
    binary_cycles: Rate = 1.5
    exp_cycles: Rate = 2.0
    reduce_cycles: Rate = 7.0
    shuffle_cycles: Rate = 1.0
    blocking_share: Share = 1.0
    """What turning channels into blocks costs, as a share of another shuffle."""
    window_cycles: Rate = 2.0
    gather_cycles: Rate = 12.0
    sort_cycles: Rate = 32.0
    scalar_cycles: Rate = 8.0
    """One scalar operation."""
    mask_cycles: Cost = 7000.0
    """Attention's scalar work for a block on the diagonal; the next, for a copy from a page of keys."""
    page_cycles: Cost = 600.0
    flag_cycles: Cost = 200.0
    """A flag between cores."""
    scheduler_cycles: Rate = 1.0
    """A cycle of the scheduler of tile tasks."""
    aicpu_start_us: Cost = 70.0
    aicpu_operation_ns: Rate = 1.0


class Measurement(Section, frozen=True):
    """How measuring a kernel changes its time. Only replay and calibration read these, never a run."""

    timer_gap_us: Cost = 1.0
    """What a loop timed by events adds."""
    profiler_us: Cost = 0.1
    """What profiling adds to a kernel. One on the Cube takes the next too."""
    profiler_cube_us: Cost = 0.5
    repeated_start_share: Share = 1.0
    """The share of `core_start_us` that a kernel still pays when it is launched again and again."""
    in_model_hit_share: Share = 0.7
    """How often the inputs of a kernel inside a model are in L2, if they fit."""
    in_model_partial_share: Share = 0.3
    """How much of L2 still helps a kernel that does not fit."""


class Energy(Section, frozen=True):
    """Estimates. The defaults follow published figures for 7 nm (Jouppi and others, "Ten Lessons", 2021)."""

    max_w: Cost = 0.0
    """0 for a chip whose power is not known, which gives no energy."""
    base_w: Cost = 0.0
    """What it draws when idle, apart from the leakage of its arrays and its memories."""
    mac_leak_uw: Cost = 100.0
    sram_leak_mw_per_mib: Cost = 25.0
    scale: Cost = 1.0
    """On all that follow. A preset's makes it draw `max_w` with every unit at its peak."""
    mac_pj: Cost = 0.72
    """In fp16. A cycle of the array costs the same in every dtype."""
    vector_pj: Cost = 14.0
    """An operation on 32 bits, with its operands' trips to the Vector unit's buffer."""
    l0_byte_pj: Cost = 2.8
    l1_byte_pj: Cost = 1.8
    """For a byte that comes into a core, or leaves it."""
    l2_byte_pj: Cost = 8.0
    dram_byte_pj: Cost = 40.0


class Chip(Section, frozen=True):
    name: str
    family: str
    """CANN's short name, on which some compiler rules key: Ascend910B, Ascend910_93, Ascend310P, ..."""
    architecture: int
    clock_mhz: Rate
    cores: Cores
    core: Core
    cube_depth: CubeDepth
    features: Features
    l2: L2
    dram: Dram
    cube: Cube = Cube()
    library: Library = Library()
    host: Host = Host()
    dma: Dma = Dma()
    timing: Timing = Timing()
    measurement: Measurement = Measurement()
    energy: Energy = Energy()
    stale_fit: bool = False
    """Its timing was fitted to an earlier simulator, so it is not calibrated for this one."""
    overridden: tuple[str, ...] = ()
    """Keys whose values differ from the preset of this name."""

    def __post_init__(self) -> None:
        if self.dram.usable_bytes > self.dram.size_bytes:
            raise ValueError(
                "dram.usable_bytes is larger than dram.size_bytes; give one of them, and the other follows"
            )
        if self.cores.split and not self.cores.vector:
            raise ValueError("a split chip needs at least one vector core")

    @property
    def idle_w(self) -> float:
        core, energy = self.core, self.energy
        buffers = self.cores.cube * (core.l0a_bytes + core.l0b_bytes + core.l0c_bytes + core.l1_bytes)
        sram_mib = (buffers + self.vector_cores * core.ub_bytes + self.l2.size_bytes) / 2**20
        macs = self.cores.cube * self.macs_per_step()
        leakage_w = macs * energy.mac_leak_uw / 1e6 + sram_mib * energy.sram_leak_mw_per_mib / 1e3
        return min(energy.max_w, energy.base_w + leakage_w)

    @property
    def vector_cores(self) -> int:
        """The cores that can run a vector kernel."""
        return self.cores.vector if self.cores.split else self.cores.cube + self.cores.vector

    @property
    def vectors_per_cube(self) -> int:
        """The Vector units that work beside each Cube in a mixed kernel."""
        return max(1, self.cores.vector // self.cores.cube) if self.cores.split else 1

    @property
    def l2_capacity_bytes(self) -> float:
        """What it holds as a cache."""
        return 0.0 if self.l2.scratchpad else self.l2.size_bytes * self.timing.l2_usable_share

    @property
    def has_cache(self) -> bool:
        return self.l2_capacity_bytes > 0

    def l2_surviving_share(self, distance_bytes: float) -> float:
        """The share of some data that is still in L2 after this many distinct bytes, its own included, were touched."""
        if not self.has_cache:
            return 0.0
        return min(1.0, max(0.0, 0.5 + (1 - distance_bytes / self.l2_capacity_bytes) / (2 * L2_SOFT_EDGE)))

    def depth(self, dtype: DType, hf32: bool = False) -> int:
        """The Cube's K per cycle for this dtype, or 0."""
        if dtype is DType.FP32 and hf32 and self.cube_depth.hf32:
            return self.cube_depth.hf32
        name = "fp8" if dtype.startswith("fp8") else dtype.removeprefix("u")
        return int(getattr(self.cube_depth, name, 0))

    def macs_per_step(self, dtype: DType = DType.FP16, hf32: bool = False) -> int:
        return self.cube.rows * self.cube.columns * self.depth(dtype, hf32)

    def peak_macs_per_us(self, dtype: DType = DType.FP16) -> float:
        return self.cores.cube * self.clock_mhz * self.macs_per_step(dtype)
