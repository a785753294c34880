"""An inference engine as data: its rules, the sequence of its step, and the host's time. It knows no chip or model."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from compiler.target.chip import Cost, Section
from npusim.serving.options import MAX_SEQUENCES, MAX_STEP_TOKENS, Serving

Mode = Literal["graph", "piecewise", "eager"]
Phase = Literal["prepare", "agree", "drain", "forward", "head", "verify", "read", "draft"]
"""`StepTimer` has a method for each."""
Amount = Annotated[int, Meta(ge=0, le=2**40)]
_ONCE_IN_A_STEP = ("prepare", "forward", "head", "draft")
_GRAPH_MODES: dict[str, tuple[Mode, Mode]] = {
    "none": ("eager", "eager"),
    "piecewise": ("piecewise", "piecewise"),
    "full": ("graph", "graph"),
    "full_decode_only": ("graph", "eager"),
    "full_and_piecewise": ("graph", "piecewise"),
}


class Scheduling(Section, frozen=True):
    max_num_batched_tokens: Annotated[int, Meta(ge=1, le=MAX_STEP_TOKENS)] = 2048
    max_num_seqs: Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)] = 256
    enable_chunked_prefill: bool = True
    enable_prefix_caching: bool = True
    async_scheduling: bool = False
    """The host prepares a step while the one before runs, and so sees a new request one step later."""
    gpu_memory_utilization: Annotated[float, Meta(ge=1e-3, le=1)] = 0.9
    prefills_first: bool = False
    """Prompts go before all decodes, in steps of their own."""
    late_tokens: Literal["never", "on_one_chip", "always"] = "never"
    """When one process both schedules and launches, a step's tokens leave only once it has launched the next."""
    reserved_output_tokens: Amount = 0
    """A request starts only if it and all that run have room for this much of their answers."""


class Graphs(Section, frozen=True):
    sizes: tuple[Annotated[int, Meta(ge=1, le=MAX_STEP_TOKENS)], ...] = ()
    """A step is padded to the next of these, and a larger step runs eagerly. With none, all steps fit."""
    counts: Literal["tokens", "sequences"] = "tokens"
    """What the sizes count. An engine that counts sequences also has a graph for its full batch."""
    decode: Mode = "graph"
    """How a step that only decodes is launched. `piecewise` leaves attention outside the graphs."""
    prefill: Mode = "graph"


class Memory(Section, frozen=True):
    counts_activations: bool = True
    """Its share of memory includes those of a full step."""
    equal_pages: bool = False
    """Unlike layers share one pool of equal pages, in equal groups. Pages, states and groups are padded to that."""
    expert_buffer_bytes: Amount = 0
    """What the exchange between the ranks of a model with experts takes."""
    replica_buffer_bytes: Amount = 0
    """What the data-parallel group takes, if not HCCL's usual buffer."""
    other_groups: Amount = 0
    """Groups of HCCL's that no layer uses, such as that of all ranks."""


class Calls(Section, frozen=True):
    """Launches of small kernels that the engine makes beyond those which npusim compiles."""

    plain: Amount = 0
    triton: Amount = 0
    collectives: Amount = 0
    waits: Amount = 0
    """Values that the host reads back from the device."""


class Launches(Section, frozen=True):
    """The first six are for each layer."""

    latent_decode: Calls = Calls()
    latent_prefill: Calls = Calls()
    linear_decode: Calls = Calls()
    linear_prefill: Calls = Calls()
    experts: Calls = Calls()
    all_to_all: Calls = Calls()
    """Beside those of `experts`."""
    head: Calls = Calls()
    verify: Calls = Calls()


class HostCosts(Section, frozen=True):
    request_us: Cost = 0.0
    """The front end takes in one request at a time, for this and `prompt_token_us` for each of its tokens."""
    prompt_token_us: Cost = 0.0
    step_us: Cost = 0.0
    """Scheduling a step and preparing its inputs take this, and `sequence_us` for each sequence."""
    sequence_us: Cost = 0.0
    agree_us: Cost = 0.0
    """Each round of the all-reduce among the hosts of ranks that step together."""
    gap_us: Cost = 0.0
    """What the device waits at a step's start, for its inputs and for its graph to begin."""
    kernel_us: Cost = 0.0
    """For each kernel that is launched eagerly."""
    triton_us: Cost = 0.0
    """The same for a kernel that is written in Triton, whose launcher is Python."""
    collective_us: Cost = 0.0
    wait_us: Cost = 0.0
    """Reading a value back, once the device has it."""
    piece_us: Cost = 0.0
    """For each layer of a piecewise graph: its launch, and the attention that runs outside it."""
    update_us: Cost = 0.0
    """For each layer of a whole graph whose attention must be told the new lengths."""
    draft_us: Cost = 0.0
    """Preparing each pass that drafts a token."""
    join_us: Cost = 0.0
    """What the device waits at each collective: for the hand-over to HCCL's stream, and for the latest rank."""


class Kernels(Section, frozen=True):
    """Where the engine's kernels are not those that npusim compiles."""

    samples_all_tokens: bool = False
    """Its sampler sorts the whole vocabulary."""
    small_us: Cost = 0.0
    """The device's time for each plain one of `Launches`."""
    triton_us: Cost = 0.0
    linear_prefill_factor: Annotated[float, Meta(ge=0.01, le=1000)] = 1.0
    """Linear attention reads a prompt in a chain of kernels, which takes this many times as long as one fused."""


class Checked(Section, frozen=True):
    """Measured over predicted, on benchmarks: four in five lay between `low` and `high`. 0 if nothing was measured."""

    low: Cost = 0.0
    high: Cost = 0.0
    linked_low: Cost = 0.0
    """The same for servers of several chips."""
    linked_high: Cost = 0.0
    architecture: Amount = 0
    """That of the chips on which they ran. On another, the range of its kernels counts too."""
    misfit_percent: Cost = 0.0
    """How far off its worst figure stayed, where a fit failed. Such an engine has no range."""


class Engine(Section, frozen=True):
    name: str
    step: tuple[Phase, ...] = _ONCE_IN_A_STEP  # type: ignore[assignment]
    vector_collectives: bool = False
    """It sets HCCL_OP_EXPANSION_MODE=AIV, which is the system's `hccl.vector`."""
    expert_spread: Annotated[float, Meta(ge=0, le=8)] = 0.0
    """For a load that does not say: the standard deviation of the experts' tokens, over the mean."""
    acceptance_spread: Annotated[float, Meta(ge=0, le=0.9)] = 0.0
    """Likewise, how much requests differ in the drafts that they accept. At 1, each would accept all or none."""
    scheduler: Scheduling = Scheduling()
    graphs: Graphs = Graphs()
    memory: Memory = Memory()
    launches: Launches = Launches()
    kernels: Kernels = Kernels()
    host: HostCosts = HostCosts()
    checked: Checked = Checked()

    def __post_init__(self) -> None:
        if list(self.graphs.sizes) != sorted(set(self.graphs.sizes)):
            raise ValueError("graphs.sizes must rise")
        if tuple(phase for phase in self.step if phase in _ONCE_IN_A_STEP) != _ONCE_IN_A_STEP:
            raise ValueError(f"step must hold {', '.join(_ONCE_IN_A_STEP)}, once each and in that order")

    def asked(self, serving: Serving) -> "Engine":
        """With the user's flags in place of its defaults."""

        def given(*names: str) -> dict[str, object]:
            return {name: value for name in names if (value := getattr(serving, name, None)) is not None}

        memory = self.memory
        if serving.hccl_buffsize:  # a group has two such buffers
            memory = replace(memory, expert_buffer_bytes=2 * serving.hccl_buffsize * 2**20)
        return replace(
            self,
            scheduler=replace(self.scheduler, **given(*Scheduling.__struct_fields__)),
            graphs=self._asked_graphs(serving),
            memory=memory,
            **given("expert_spread", "acceptance_spread"),
        )

    def _asked_graphs(self, serving: Serving) -> Graphs:
        graphs = self.graphs
        if mode := "none" if serving.enforce_eager else serving.cudagraph_mode:
            decode, prefill = _GRAPH_MODES[mode]
            graphs = replace(graphs, decode=decode, prefill=prefill)
        sizes = sorted(set(serving.cudagraph_capture_sizes or graphs.sizes))
        if most := serving.max_cudagraph_capture_size:
            if not serving.cudagraph_capture_sizes:  # the usual sizes go on in steps of 16
                sizes += range(max(sizes, default=0) + 16, min(most, MAX_STEP_TOKENS) + 1, 16)
            sizes = [size for size in sizes if size <= most] or [most]
        return replace(graphs, sizes=tuple(sizes))
