"""The rules partitioner: CANN's UB fusion, which estimates no time.

Serving engines' own kernels are taken first. Then each matmul or convolution takes the elementwise ops that follow it,
and the remaining elementwise ops join their readers.

A group runs at the position of its last node, and a node joins a group only if all that depends on it runs no earlier,
so the groups stay in topological order and no cycle can form.
"""

from __future__ import annotations

import dataclasses
import heapq

from compiler import kernels
from compiler.ir import Graph, Node
from compiler.kernels import engines
from compiler.kernels.fusion import PRODUCT_FAMILIES, is_positionwise
from compiler.kernels.kernel import Subgraph
from compiler.ops import OPS, Family, Trait
from compiler.ops.sharing import is_view
from compiler.options import Decision, Log, Options
from compiler.passes.context import layers_of, same_scope
from compiler.passes.selection import enabled_passes

MOST_NODES = 28
MOST_READERS = 6
_IN_FIXPIPE = ("Cast", "Quantize", "Dequantize")


def partition(graph: Graph, lowering: kernels.Lowering, options: Options, log: Log) -> list[Subgraph]:
    """Subgraphs in topological order that cover the sorted graph. A view is a subgraph of its own."""
    partitioner = _Partitioner(graph, lowering, log)
    enabled = enabled_passes(options)
    if {"ub_fusion", "engine_fusion"} <= enabled:
        partitioner.take_engine_kernels()
    if {"ub_fusion", "ub_cube_fusion"} <= enabled:
        partitioner.follow_cube_ops()
    if {"ub_fusion", "ub_elementwise_fusion"} <= enabled and lowering.chip.features.ub_fusion:
        partitioner.join_elementwise_ops()
    return partitioner.subgraphs()


class _Partitioner:
    def __init__(self, graph: Graph, lowering: kernels.Lowering, log: Log) -> None:
        self.lowering, self.chip, self.log = lowering, lowering.chip, log
        self.nodes, self.outputs = graph.nodes, set(graph.outputs.values())
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.last = {node: node for node in self.nodes}
        """For each node, the last node of its group."""
        self.settled: set[Node] = set()
        """The members of groups that no elementwise op may join."""
        self.reasons: dict[Node, str] = {}

    def take_engine_kernels(self) -> None:
        for node in self.nodes:
            groups = (sorted(group, key=self.position.__getitem__) for group in engines.candidates(node))
            if members := next(filter(self._is_engine_kernel, groups), None):
                self.last.update(dict.fromkeys(members, members[-1]))
                self.settled.update(members)
                self._record("engine_kernel", True, members, str(engines.engine_type(members)))

    def _is_engine_kernel(self, members: list[Node]) -> bool:
        if not engines.engine_type(members) or self.settled.intersection(members):
            return False
        end, others = self.position[members[-1]], {x for node in members for x in node.successors} - set(members)
        in_order = all(self.position[other] > end for other in others)
        return in_order and all(same_scope(members[0], node) for node in members) and not self._refusal(members)

    def follow_cube_ops(self) -> None:
        for node in [node for node in self.nodes if node not in self.settled]:
            if OPS[node.op].family in PRODUCT_FAMILIES and not kernels.aicpu_reason(node, self.chip):
                candidates, reason = self._followers(node)
                while len(candidates) > 1 and (refusal := self._refusal(candidates[-1])):
                    reason = refusal
                    candidates.pop()
                members = candidates[-1]
                self.last.update(dict.fromkeys(members, members[-1]))
                self.settled.update(members)
                self.reasons[members[-1]] = reason
                if len(members) > 1:
                    self._record("cube_epilogue", True, members, "+".join(member.op for member in members))
                elif any(OPS[reader.op].family is Family.ELEMENTWISE for reader in node.successors):
                    self._record("cube_epilogue", False, members, reason)

    def _followers(self, cube: Node) -> tuple[list[list[Node]], str]:
        """Ever longer groups that start with `cube` and have one result, and why there is no longer one."""
        members: list[Node] = []
        closed: list[list[Node]] = []
        waiting = [self.position[cube]]
        while waiting:
            node = self.nodes[heapq.heappop(waiting)]
            if members and (reason := self._cannot_follow(members, node)):
                return closed, "its result has several readers" if waiting else reason
            members.append(node)
            if not waiting or (node.op == "Requantize" and cube.op == "QuantConv"):  # which gives int8 as well
                closed.append(list(members))
            if node.before or any(result in self.outputs for result in node.outputs):
                return closed, "other nodes wait for it" if node.before else "its result is a graph output"
            waiting = sorted({*waiting, *(self.position[reader] for reader in node.successors)})
        return closed, "nothing reads its result"

    def _cannot_follow(self, members: list[Node], node: Node) -> str | None:
        cube, result = members[0], members[0].outputs[0]
        if reason := self._cannot_join(node, cube):
            return reason
        if len(members) >= MOST_NODES:
            return f"a kernel holds at most {MOST_NODES} ops"
        if node.outputs[0].shape != result.shape:
            return f"{node.op} changes the shape"
        if not is_positionwise(node):
            return f"no template puts {node.op} after a Cube op"
        if not self.chip.features.ub_fusion and not _runs_in_fixpipe(node):
            return f"{self.chip.name} has no UB fusion, and FixPipe cannot do {node.op}"
        merges = any(x.producer not in members and x.shape == result.shape and not x.constant for x in node.operands)
        if merges and OPS[cube.op].family is Family.CONV and any(member.op in ("Silu", "Mish") for member in members):
            return "the convolution's template ends at its activation"
        return None

    def _cannot_join(self, node: Node, other: Node) -> str | None:
        if OPS[node.op].family is not Family.ELEMENTWISE or not node.inputs or len(node.outputs) != 1:
            return f"{node.op} is not elementwise"
        if node in self.settled:
            return f"{node.op} has joined another kernel"
        if not same_scope(node, other):
            return f"{node.op} has another stream label or core limit"
        if OPS[node.op].traits & (Trait.MUTATES | Trait.STATEFUL):
            return f"{node.op} has side effects"
        return f"{node.op} runs on the AICPU" if kernels.aicpu_reason(node, self.chip) else None

    def join_elementwise_ops(self) -> None:
        sizes: dict[Node, int] = {}
        for node in reversed(self.nodes):
            if self._cannot_join(node, node):
                continue
            sizes[node] = 1
            last = min((self.last[other] for other in node.successors), key=self.position.__getitem__, default=None)
            result = node.outputs[0]
            if last not in sizes or not any(self.last[reader] is last for reader in result.consumers):
                continue
            reason: str | None
            if len(result.consumers) > MOST_READERS:
                reason = f"its result has more than {MOST_READERS} readers"
            elif sizes[last] >= MOST_NODES:
                reason = f"a kernel holds at most {MOST_NODES} ops"
            elif result.shape != last.outputs[0].shape:
                reason = "its reader changes the shape"
            elif not (reason := self._cannot_join(last, node) or _cannot_stream(node, self.last, last)):
                self.last[node] = last
                sizes[last] += 1
                continue
            self.reasons[node] = reason
            self._record("elementwise", False, [node], reason)

    def subgraphs(self) -> list[Subgraph]:
        groups: dict[Node, list[Node]] = {}
        for node in self.nodes:
            groups.setdefault(self.last[node], []).append(node)
        result = []
        for last in self.nodes:
            members = groups.get(last, [])
            runs = [members] if last in self.settled and members else self._runs_that_fit(members)
            for run in runs:
                reason = self.reasons.get(run[-1]) or _default_reason(run[-1])
                result.append(dataclasses.replace(Subgraph.of(run, self.outputs), reason=reason))
                if len(run) > 1 and last not in self.settled:
                    self._record("elementwise", True, run, "+".join(member.op for member in run))
        return result

    def _runs_that_fit(self, members: list[Node]) -> list[list[Node]]:
        """The group or, if its tiles do not fit, consecutive parts of it."""
        if len(members) < 2 or not self._refusal(members):
            return [members] if members else []
        runs = [members[:1]]
        for node in members[1:]:
            if refusal := self._refusal([*runs[-1], node]):
                self.reasons[runs[-1][-1]] = refusal
                self._record("elementwise", False, [runs[-1][-1], node], refusal)
                runs.append([])
            runs[-1].append(node)
        return runs

    def _refusal(self, members: list[Node]) -> str | None:
        return self.lowering.refusal(Subgraph.of(members, self.outputs))

    def _record(self, rule: str, applied: bool, nodes: list[Node], detail: str) -> None:
        self.log.decisions.append(Decision("ub_fusion", rule, applied, layers_of(nodes), detail))


def _cannot_stream(node: Node, last_of: dict[Node, Node], last: Node) -> str | None:
    """Ops such as SwiGLU and RoPE are kernels of their own: they pair up elements that lie apart."""
    for member in (node, *(reader for reader in node.outputs[0].consumers if last_of[reader] is last)):
        if not is_positionwise(member):
            return f"{member.op} is a kernel of its own"
    return None


def _runs_in_fixpipe(node: Node) -> bool:
    is_bias = node.op == "Add" and any(x.constant and x.elements == max(x.shape, default=1) for x in node.operands)
    return is_bias or node.op in _IN_FIXPIPE or Trait.FIXPIPE in OPS[node.op].traits


def _default_reason(node: Node) -> str:
    return "a view needs no kernel" if is_view(node) else "no fusion rule joins it to a reader"
