"""A row of each of a run's tables. docs/reference/outputs.md describes each column."""

from typing import NamedTuple, TypedDict


class KernelRow(TypedDict):
    """A kernel or a collective. What a session's single op does not know is None."""

    name: str
    type: str
    ops: list[str]
    engine: str
    stream: int
    start_us: float
    duration_us: float
    bound: str
    task: int
    family: str | None
    dtype: str | None
    layers: list[str]
    nodes: list[str] | None
    main_op: str | None
    attributes: str | None
    structure: str | None
    input_names: list[str] | None
    input_shapes: list[list[int]] | None
    input_storage_shapes: list[list[int]] | None
    input_dtypes: list[str] | None
    input_formats: list[str] | None
    input_bytes: int | None
    output_names: list[str] | None
    output_shapes: list[list[int]] | None
    output_storage_shapes: list[list[int]] | None
    output_dtypes: list[str] | None
    output_formats: list[str] | None
    output_bytes: int | None
    tiling: str | None
    blocks: int | None
    cube_cores: int
    vector_cores: int
    macs: float | None
    issued_macs: float | None
    peak_macs_per_us: float | None
    dram_bytes: float
    l2_bytes: float
    energy_j: float | None
    input_l2_hit_shares: list[float] | None
    workspace_bytes: int | None
    cause_cube_us: float
    cause_vector_us: float
    cause_l1_feed_us: float
    cause_port_us: float
    cause_l2_us: float
    cause_dram_us: float
    cause_pcie_us: float
    cause_scalar_us: float
    cause_launch_us: float
    cause_event_wait_us: float
    cause_imbalance_us: float
    cause_aicpu_us: float
    cause_link_us: float
    pipe_scalar_us: float
    pipe_mte2_us: float
    pipe_mte1_us: float
    pipe_cube_us: float
    pipe_fixpipe_us: float
    pipe_vector_scalar_us: float
    pipe_vector_mte2_us: float
    pipe_vector_us: float
    pipe_mte3_us: float
    cut_reason: str | None
    estimated_us: float | None
    estimate_terms: str | None
    group: list[int] | None
    link_bytes: float | None
    waited_us: float | None
    repeats: float | None
    rank: int


class StageRow(TypedDict):
    """A stage of a model that has several."""

    stage: str
    name: str
    repeats: float
    each_us: float
    latency_us: float
    share: float
    chips: int
    bound: str | None
    parameters: int | None
    macs: float
    peak_memory_bytes: int


class LayerRow(TypedDict):
    """A layer of the model, with the kernels that are named after it."""

    layer: str
    fused_layers: list[str]
    types: list[str]
    kernel_count: int
    kernel_us: float
    critical_us: float
    bound: str | None
    cause_cube_us: float
    cause_vector_us: float
    cause_l1_feed_us: float
    cause_port_us: float
    cause_l2_us: float
    cause_dram_us: float
    cause_pcie_us: float
    cause_scalar_us: float
    cause_launch_us: float
    cause_event_wait_us: float
    cause_imbalance_us: float
    cause_aicpu_us: float
    cause_link_us: float
    cause_host_us: float
    cube_busy_us: float
    cube_useful_us: float
    macs: float
    issued_macs: float
    dram_bytes: float


class PathRow(TypedDict):
    """A stretch of the critical path."""

    kind: str
    name: str
    task: int | None
    layer: str | None
    in_latency: bool
    start_us: float
    end_us: float
    cause_cube_us: float
    cause_vector_us: float
    cause_l1_feed_us: float
    cause_port_us: float
    cause_l2_us: float
    cause_dram_us: float
    cause_pcie_us: float
    cause_scalar_us: float
    cause_launch_us: float
    cause_event_wait_us: float
    cause_imbalance_us: float
    cause_aicpu_us: float
    cause_link_us: float
    cause_host_us: float
    rank: int


class TaskRow(TypedDict):
    """Anything that a stream ran."""

    task: int
    name: str
    kind: str
    stream: int
    issued_us: float
    start_us: float
    end_us: float
    host_call: int | None
    released_by: int | None
    event_record: int | None
    dma_engine: str | None
    copied_bytes: int | None
    aicpu_core_ids: list[int]
    waited_for: int | None
    rank: int


class HostRow(TypedDict):
    """A call that the host made."""

    host_call: int
    name: str
    start_us: float
    end_us: float
    waiting: bool
    rank: int


class PipeRow(TypedDict):
    """What alike cores did in one phase of a kernel."""

    task: int
    core_kind: str
    core_ids: list[int]
    start_us: float
    end_us: float
    pipe_scalar_us: float
    pipe_mte2_us: float
    pipe_mte1_us: float
    pipe_cube_us: float
    pipe_fixpipe_us: float
    pipe_vector_scalar_us: float
    pipe_vector_mte2_us: float
    pipe_vector_us: float
    pipe_mte3_us: float
    rank: int


class InstructionRow(TypedDict):
    """One instruction of one core."""

    task: int
    core_kind: str
    core_id: int
    pipe: str
    label: str
    start_us: float
    end_us: float
    rank: int


class BandwidthRow(TypedDict):
    """Rates that hold until the next row."""

    time_us: float
    dram_gb_s: float
    l2_gb_s: float
    h2d_gb_s: float
    d2h_gb_s: float
    rank: int


class MemoryRow(TypedDict):
    """The memory that is in use until the next row."""

    time_us: float
    weights_bytes: int
    kv_cache_bytes: int
    activations_bytes: int
    workspace_bytes: int
    hccl_bytes: int
    rank: int


class TensorRow(TypedDict):
    """A tensor, where it lived and for how long."""

    name: str
    shape: list[int]
    dtype: str
    format: str
    size_bytes: int
    level: str
    l2_hit_share: float | None
    region: str | None
    offset_bytes: int | None
    producer: str | None
    first_us: float | None
    last_us: float | None
    rank: int


class NumericsRow(TypedDict):
    """How close a node's values are to those in fp32."""

    layer: str
    node: str
    op: str
    dtype: str
    largest_value: float
    not_finite_share: float
    cosine: float | None
    relative_error: float | None
    keep: bool


class Operand(NamedTuple):
    dtype: str
    shape: list[int]
    storage_shape: list[int]
    format: str


def operands_of(kernel: KernelRow, side: str) -> list[Operand]:
    """Those of the side `input` or `output`; none if they are not known."""
    if side == "input":
        columns = (
            kernel["input_dtypes"],
            kernel["input_shapes"],
            kernel["input_storage_shapes"],
            kernel["input_formats"],
        )
    else:
        columns = (
            kernel["output_dtypes"],
            kernel["output_shapes"],
            kernel["output_storage_shapes"],
            kernel["output_formats"],
        )
    return [Operand(*cells) for cells in zip(*(column or () for column in columns))]
