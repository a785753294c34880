"""The kernel table: what the device measured, joined with what the compiler knew. Collectives are rows of it too."""

from collections.abc import Mapping, Sequence

from compiler.ir import DType, Node, Tensor
from compiler.ir.program import Compute, Engine, Unit, instructions
from compiler.kernels.kernel import Kernel
from compiler.ops.registry import OPS
from compiler.plan.plan import CollectiveTask, KernelTask, RankPlan
from compiler.target import Chip
from npusim.device.timeline import CollectiveStats, TaskRecord, Timeline
from npusim.results.activity import finished, finished_kernels
from npusim.results.encoding import json_text
from npusim.results.schema import CAUSE_COLUMNS, COLLECTIVE_ENGINE, PIPE_COLUMNS, TABLES, Row
from npusim.results.structure import describe, needs_description

_MOVERS = {"sdma": "SDMA", "vector": "vector cores"}


def kernel_rows(timeline: Timeline, chip: Chip, plan: RankPlan | None) -> list[Row]:
    """A kernel's `tag` may be its plan task or its `Kernel`. What is not known stays None."""
    nodes = {node.name: node for node in plan.graph.nodes} if plan else {}
    tensors = {tensor.name: tensor for tensor in plan.graph.tensors()} if plan else {}
    described: dict[int, Row] = {}
    structures: dict[int, str | None] = {}
    rows = []
    for record, stats, start_us, end_us in finished_kernels(timeline):
        row: Row = dict.fromkeys(TABLES["kernels"])
        row.update(
            name=record.name,
            type=record.name,
            ops=[],
            layers=[record.name],
            engine=str(_engine_of(record)),
            stream=record.stream,
            start_us=start_us,
            duration_us=end_us - start_us,
            bound=stats.bound,
            task=record.index,
            cube_cores=len(record.cube_cores),
            vector_cores=len(record.vector_cores),
            dram_bytes=float(stats.dram_bytes),
            l2_bytes=float(stats.l2_bytes),
        )
        row.update({column: stats.causes_us.get(cause, 0.0) for cause, column in CAUSE_COLUMNS.items()})
        row.update({column: stats.pipe_us.get(pipe, 0.0) for pipe, column in PIPE_COLUMNS.items()})
        kernel = getattr(record.tag, "kernel", record.tag)
        if isinstance(kernel, Kernel):
            if id(kernel) not in described:
                described[id(kernel)] = _of_kernel(kernel, chip)
            row.update(described[id(kernel)])
        if isinstance(record.tag, KernelTask):
            row.update(_of_task(record.tag), input_l2_hit_shares=list(stats.hit_shares[: len(record.tag.inputs)]))
            if nodes:
                row.update(_of_graph(record.tag, nodes, tensors))
                if id(kernel) not in structures:
                    structures[id(kernel)] = _structure(record.tag, nodes, tensors)
                row["structure"] = structures[id(kernel)]
        rows.append(row)
    rows += (
        _collective_row(record, record.collective, start_us, end_us, nodes[record.name])
        for record, start_us, end_us in finished(timeline)
        if record.collective
    )
    return sorted(rows, key=lambda row: (row["start_us"], row["task"]))


def _collective_row(
    record: TaskRecord,
    stats: CollectiveStats,
    arrived_us: float,
    end_us: float,
    node: Node,
) -> Row:
    """It starts when the last rank of its group has come to it."""
    task, group = record.tag, stats.collective.group
    assert isinstance(task, CollectiveTask)
    attributes = {key: value for key, value in node.attributes.items() if key != "group"}
    zeros = (*CAUSE_COLUMNS.values(), *PIPE_COLUMNS.values(), "macs", "issued_macs", "dram_bytes", "l2_bytes")
    return {
        **dict.fromkeys(TABLES["kernels"]),
        **dict.fromkeys(zeros, 0.0),
        **dict.fromkeys(("cube_cores", "workspace_bytes"), 0),
        **dict.fromkeys(("blocks", "vector_cores"), len(record.vector_cores or record.cube_cores)),
        **dict.fromkeys(("duration_us", "cause_link_us"), end_us - stats.met_us),
        "name": record.name,
        "type": OPS[node.op].cann_type,
        "ops": [OPS[node.op].cann_type],
        "engine": COLLECTIVE_ENGINE,
        "stream": record.stream,
        "start_us": stats.met_us,
        "bound": "link",
        "task": record.index,
        "family": "collective",
        "dtype": str((node.operands or node.outputs)[0].dtype),
        "layers": list(task.layers),
        "nodes": [node.name],
        "main_op": node.op,
        "attributes": json_text(attributes | {"bytes": stats.collective.nbytes}),
        "input_names": list(task.inputs),
        "output_names": list(task.outputs),
        **_of_operands("input", node.operands),
        **_of_operands("output", node.outputs),
        "tiling": f"{stats.algorithm} among {len(group)} ranks, by {_MOVERS[stats.engine]}",
        "estimated_us": task.estimated_us,
        "group": list(group),
        "link_bytes": float(stats.link_bytes),
        "waited_us": stats.met_us - arrived_us,
    }


def _engine_of(record: TaskRecord) -> Engine:
    if record.aicpu_cores:
        return Engine.AI_CPU
    if record.cube_cores:
        return Engine.MIX if record.vector_cores else Engine.AI_CORE
    return Engine.AI_VECTOR_CORE


def _of_kernel(kernel: Kernel, chip: Chip) -> Row:
    cube_steps = sum(
        blocks.count * times * amount
        for phase in kernel.program.phases
        for blocks in phase.blocks
        for instruction, times in instructions(blocks.body)
        if isinstance(instruction, Compute)
        for unit, amount in instruction.work
        if unit is Unit.CUBE_STEP
    )
    macs_per_step = kernel.cube_macs_per_step or 256 * chip.depth(DType.FP16)
    return {
        "type": kernel.type,
        "ops": list(kernel.ops),
        "engine": str(kernel.engine),
        "family": kernel.family,
        "dtype": str(kernel.dtype),
        "tiling": kernel.tiling,
        "blocks": kernel.program.cores,
        "macs": float(kernel.macs),
        "issued_macs": float(cube_steps * macs_per_step),
        "peak_macs_per_us": float(chip.cores.cube * chip.clock_mhz * macs_per_step),
        "workspace_bytes": int(kernel.workspace_bytes),
    }


def _of_task(task: KernelTask) -> Row:
    return {
        "layers": list(task.layers),
        "nodes": list(task.nodes),
        "input_names": list(task.inputs),
        "output_names": list(task.outputs),
        "cut_reason": task.reason,
        "estimated_us": sum(task.estimate_us.values()) if task.estimate_us else None,
        "estimate_terms": json_text(task.estimate_us) if task.estimate_us else None,
    }


def _of_graph(task: KernelTask, nodes: Mapping[str, Node], tensors: Mapping[str, Tensor]) -> Row:
    members = [nodes[name] for name in task.nodes]
    main = next((node for node in members if task.kernel.type in (OPS[node.op].cann_type, node.op)), members[0])
    return {
        "main_op": main.op,
        "attributes": json_text(main.attributes),
        **_of_operands("input", [tensors[name] for name in task.inputs]),
        **_of_operands("output", [tensors[name] for name in task.outputs]),
    }


def _structure(task: KernelTask, nodes: Mapping[str, Node], tensors: Mapping[str, Tensor]) -> str | None:
    subgraph = task.subgraph(nodes, tensors)
    return json_text(describe(subgraph)) if needs_description(subgraph) else None


def _of_operands(side: str, tensors: Sequence[Tensor]) -> Row:
    return {
        f"{side}_shapes": [list(map(int, tensor.shape)) for tensor in tensors],
        f"{side}_storage_shapes": [list(map(int, tensor.storage_shape)) for tensor in tensors],
        f"{side}_dtypes": [str(tensor.dtype) for tensor in tensors],
        f"{side}_formats": [str(tensor.layout.format) for tensor in tensors],
        f"{side}_bytes": sum(tensor.nbytes for tensor in tensors),
    }
