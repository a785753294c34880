"""Which kernels run side by side on different streams."""

from collections.abc import Sequence

from compiler.ir import Node
from compiler.partition.flow import Flow, Launch
from compiler.timing.schedule import Demand, Placed, Schedule


def on_streams(flow: Flow, launches: Sequence[tuple[Launch, Demand]], streams: int) -> tuple[float, list[Launch]]:
    """The predicted latency, and the kernels. Each takes the stream where it starts soonest."""
    schedule, result = Schedule(flow.chip), []
    ends: dict[Node, list[Placed]] = {}
    for launch, demand in launches:
        nodes = launch.nodes
        after = list({placed for node in nodes for need in flow.needs[node] for placed in ends.get(need, ())})
        if nodes[0] not in flow.free:
            stream = schedule.soonest_stream(streams, demand, after)
            after = [schedule.place(stream, demand, after)]
            launch = launch._replace(stream=stream) if streams > 1 else launch
        ends.update(dict.fromkeys(nodes, after))
        result.append(launch)
    return schedule.latency_us, result
