"""An inference engine as data: its scheduler's defaults, its graphs, and the host's time. It knows no chip or model."""

import math
from bisect import bisect_left
from statistics import NormalDist
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from compiler.target.chip import Cost, Section
from npusim.serving.options import MAX_SEQUENCES, MAX_STEP_TOKENS, Serving

Mode = Literal["graph", "piecewise", "eager"]


class Scheduling(Section, frozen=True):
    max_num_batched_tokens: Annotated[int, Meta(ge=1, le=MAX_STEP_TOKENS)] = 2048
    max_num_seqs: Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)] = 256
    enable_chunked_prefill: bool = True
    enable_prefix_caching: bool = True
    async_scheduling: bool = False
    """The host prepares a step while the one before runs, and so sees a new request one step later."""
    gpu_memory_utilization: Annotated[float, Meta(ge=1e-3, le=1)] = 0.9


class Graphs(Section, frozen=True):
    sizes: tuple[Annotated[int, Meta(ge=1, le=MAX_STEP_TOKENS)], ...] = ()
    """A step's tokens are padded to the next of these, and a larger step runs eagerly. With none, all steps fit."""
    decode: Mode = "graph"
    """How a step that only decodes is launched. `piecewise` leaves attention outside the graphs."""
    prefill: Mode = "graph"


class HostCosts(Section, frozen=True):
    request_us: Cost = 0.0
    """The front end takes in one request at a time, for this and `prompt_token_us` for each of its tokens."""
    prompt_token_us: Cost = 0.0
    step_us: Cost = 0.0
    """Scheduling a step and preparing its inputs take this, and `sequence_us` for each sequence."""
    sequence_us: Cost = 0.0
    gap_us: Cost = 0.0
    """What the device waits between steps even under asynchronous scheduling."""
    kernel_us: Cost = 0.0
    """For each kernel that is launched eagerly."""
    collective_us: Cost = 0.0
    piece_us: Cost = 0.0
    """For each layer of a piecewise graph: its launch, and the attention that runs outside it."""
    update_us: Cost = 0.0
    """For each layer of a whole graph, whose attention is told the new lengths."""
    draft_us: Cost = 0.0
    """What the device waits before each pass that drafts a token."""
    join_us: Cost = 0.0
    """What it waits at each collective: for the hand-over to HCCL's stream and back, and for the latest rank."""


class Checked(Section, frozen=True):
    """Measured over predicted, on benchmarks: four in five lay between `low` and `high`. 0 if nothing was measured."""

    low: Cost = 0.0
    high: Cost = 0.0
    linked_low: Cost = 0.0
    """The same for servers of several chips."""
    linked_high: Cost = 0.0
    misfit_percent: Cost = 0.0
    """How far off its worst figure stayed, where a fit failed. Such an engine has no range."""


class Engine(Section, frozen=True):
    name: str
    vector_collectives: bool = False
    """It sets HCCL_OP_EXPANSION_MODE=AIV, which is the system's `hccl.vector`."""
    expert_spread: Annotated[float, Meta(ge=0, le=8)] = 0.0
    """How unevenly it leaves the experts loaded: the standard deviation of their tokens, over the mean."""
    acceptance_spread: Annotated[float, Meta(ge=0, le=0.9)] = 0.0
    """How much requests differ in the drafts that they accept. At 1, each would accept either all or none."""
    scheduler: Scheduling = Scheduling()
    graphs: Graphs = Graphs()
    host: HostCosts = HostCosts()
    checked: Checked = Checked()

    def __post_init__(self) -> None:
        if list(self.graphs.sizes) != sorted(set(self.graphs.sizes)):
            raise ValueError("graphs.sizes must rise")

    def launch(self, tokens: int, prefills: bool, drafts: int) -> tuple[Mode, int]:
        """How a step is launched, and its tokens after padding. No graph is captured for more than a full batch."""
        sizes, mode = self.graphs.sizes, self.graphs.prefill if prefills else self.graphs.decode
        if mode == "eager" or not sizes:
            return mode, tokens
        largest = min(sizes[-1], self.scheduler.max_num_seqs * (1 + drafts))
        return ("eager", tokens) if tokens > largest else (mode, min(largest, sizes[bisect_left(sizes, tokens)]))

    def imbalance(self, experts: int, ranks: int, choices: int) -> float:
        """The load that the busiest of the ranks which hold whole experts can expect, as a multiple of the mean.

        Experts differ in popularity, and the fewer `choices` of an expert a step makes, the more chance adds.
        """
        if not self.expert_spread:
            return 1.0
        deviations = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))
        return min(ranks, 1 + deviations * math.sqrt(ranks * (self.expert_spread**2 / experts + 1 / choices)))

    def asked(self, serving: Serving) -> "Engine":
        """With the user's flags in place of its defaults."""
        given = {name: value for name in Scheduling.__struct_fields__ if (value := getattr(serving, name)) is not None}
        graphs = Graphs(decode="eager", prefill="eager") if serving.enforce_eager else self.graphs
        return replace(self, scheduler=replace(self.scheduler, **given), graphs=graphs)
