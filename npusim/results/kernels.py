"""The kernel table: what the device measured, joined with what the compiler knew. Collectives are rows of it too."""

from collections.abc import Mapping, Sequence

from compiler.ir import Node, Tensor
from compiler.ir.program import Compute, Engine, Pipe, Unit, instructions
from compiler.kernels.kernel import Kernel
from compiler.ops.registry import OPS
from compiler.plan.plan import CollectiveTask, KernelTask, RankPlan
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.collectives.prices import DRAM_BYTES_PER_LINK_BYTE
from npusim.device.timeline import CollectiveStats, TaskRecord, Timeline
from npusim.results.activity import finished, finished_kernels
from npusim.results.encoding import json_text
from npusim.results.energy import of_task
from npusim.results.schema import CAUSE_COLUMNS, COLLECTIVE_ENGINE, PIPE_COLUMNS, blank
from npusim.results.structure import describe, needs_description
from npusim.results.tables import KernelRow

_MOVERS = {"sdma": "SDMA", "vector": "vector cores"}


def kernel_rows(timeline: Timeline, chip: Chip, plan: RankPlan | None) -> list[KernelRow]:
    """A kernel's `tag` may be its plan task or its `Kernel`. What is not known stays None."""
    nodes = {node.name: node for node in plan.graph.nodes} if plan else {}
    tensors = {tensor.name: tensor for tensor in plan.graph.tensors()} if plan else {}
    of_kernel: dict[int, KernelRow] = {}
    rows = []
    for record, stats, start_us, end_us in finished_kernels(timeline):
        task = record.tag if isinstance(record.tag, KernelTask) else None
        kernel = task.kernel if task else record.tag
        if not isinstance(kernel, Kernel):
            row = blank(KernelRow) | {"type": record.name, "ops": [], "engine": str(_engine_of(record))}
        elif known := of_kernel.get(id(kernel)):
            row = known.copy()
        else:
            row = _of_kernel(kernel, chip)
            row["structure"] = _structure(task, nodes, tensors) if task and nodes else None
            of_kernel[id(kernel)] = row.copy()
        row |= {
            "name": record.name,
            "layers": [record.name],
            "stream": record.stream,
            "start_us": start_us,
            "duration_us": end_us - start_us,
            "bound": stats.bound,
            "task": record.index,
            "cube_cores": len(record.cube_cores),
            "vector_cores": len(record.vector_cores),
            "dram_bytes": float(stats.dram_bytes),
            "l2_bytes": float(stats.l2_bytes),
        }
        _add_times(row, stats.causes_us, stats.pipe_us)
        row["energy_j"] = _energy_j(record, chip, None)
        if task:
            _add_task(row, task)
            row["input_l2_hit_shares"] = list(stats.hit_shares[: len(task.inputs)])
        if task and nodes:
            members = [nodes[name] for name in task.nodes]
            main = next((node for node in members if task.kernel.type in (OPS[node.op].cann_type, node.op)), members[0])
            row |= {"main_op": main.op, "attributes": json_text(main.attributes)}
            _add_operands(row, [tensors[name] for name in task.inputs], [tensors[name] for name in task.outputs])
        rows.append(row)
    rows += (
        _collective_row(record, record.collective, start_us, end_us, nodes[record.name])
        | {"energy_j": _energy_j(record, chip, plan.system if plan else None)}
        for record, start_us, end_us in finished(timeline)
        if record.collective
    )
    return sorted(rows, key=lambda row: (row["start_us"], row["task"]))


def _energy_j(record: TaskRecord, chip: Chip, system: System | None) -> float | None:
    return sum(of_task(record, chip, system).values()) if chip.energy.max_w else None


def _collective_row(
    record: TaskRecord, stats: CollectiveStats, arrived_us: float, end_us: float, node: Node
) -> KernelRow:
    """It starts when the last rank of its group has come to it."""
    task, group = record.tag, stats.collective.group
    assert isinstance(task, CollectiveTask)
    attributes = {key: value for key, value in node.attributes.items() if key != "group"}
    cores = len(record.vector_cores or record.cube_cores)
    row = blank(KernelRow)
    row |= {
        "name": record.name,
        "type": OPS[node.op].cann_type,
        "ops": [OPS[node.op].cann_type],
        "engine": COLLECTIVE_ENGINE,
        "stream": record.stream,
        "start_us": stats.met_us,
        "duration_us": end_us - stats.met_us,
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
        "tiling": f"{stats.algorithm} among {len(group)} ranks, by {_MOVERS[stats.engine]}",
        "blocks": cores,
        "cube_cores": 0,
        "vector_cores": cores,
        "macs": 0.0,
        "issued_macs": 0.0,
        "dram_bytes": float(DRAM_BYTES_PER_LINK_BYTE * stats.link_bytes),
        "l2_bytes": 0.0,
        "workspace_bytes": 0,
        "estimated_us": task.estimated_us,
        "group": list(group),
        "link_bytes": float(stats.link_bytes),
        "waited_us": stats.met_us - arrived_us,
    }
    _add_times(row, {"link": row["duration_us"]}, {})
    _add_operands(row, node.operands, node.outputs)
    return row


def _add_times(row: KernelRow, causes_us: Mapping[str, float], pipes_us: Mapping[Pipe, float]) -> None:
    for cause, cause_column in CAUSE_COLUMNS.items():
        row[cause_column] = causes_us.get(cause, 0.0)
    for pipe, pipe_column in PIPE_COLUMNS.items():
        row[pipe_column] = pipes_us.get(pipe, 0.0)


def _engine_of(record: TaskRecord) -> Engine:
    if record.aicpu_cores:
        return Engine.AI_CPU
    if record.cube_cores:
        return Engine.MIX if record.vector_cores else Engine.AI_CORE
    return Engine.AI_VECTOR_CORE


def _of_kernel(kernel: Kernel, chip: Chip) -> KernelRow:
    cube_steps = sum(
        blocks.count * times * amount
        for phase in kernel.program.phases
        for blocks in phase.blocks
        for instruction, times in instructions(blocks.body)
        if isinstance(instruction, Compute)
        for unit, amount in instruction.work
        if unit is Unit.CUBE_STEP
    )
    macs_per_step = kernel.cube_macs_per_step or chip.macs_per_step()
    return blank(KernelRow) | {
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


def _add_task(row: KernelRow, task: KernelTask) -> None:
    row |= {
        "layers": list(task.layers),
        "nodes": list(task.nodes),
        "input_names": list(task.inputs),
        "output_names": list(task.outputs),
        "cut_reason": task.reason,
        "estimated_us": sum(task.estimate_us.values()) if task.estimate_us else None,
        "estimate_terms": json_text(task.estimate_us) if task.estimate_us else None,
    }


def _structure(task: KernelTask, nodes: Mapping[str, Node], tensors: Mapping[str, Tensor]) -> str | None:
    subgraph = task.subgraph(nodes, tensors)
    return json_text(describe(subgraph)) if needs_description(subgraph) else None


def _add_operands(row: KernelRow, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    row |= {
        "input_shapes": [list(map(int, tensor.shape)) for tensor in inputs],
        "input_storage_shapes": [list(map(int, tensor.storage_shape)) for tensor in inputs],
        "input_dtypes": [str(tensor.dtype) for tensor in inputs],
        "input_formats": [str(tensor.layout.format) for tensor in inputs],
        "input_bytes": sum(tensor.nbytes for tensor in inputs),
        "output_shapes": [list(map(int, tensor.shape)) for tensor in outputs],
        "output_storage_shapes": [list(map(int, tensor.storage_shape)) for tensor in outputs],
        "output_dtypes": [str(tensor.dtype) for tensor in outputs],
        "output_formats": [str(tensor.layout.format) for tensor in outputs],
        "output_bytes": sum(tensor.nbytes for tensor in outputs),
    }
