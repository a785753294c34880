"""What a user can ask of the compiler, and the record of what it decided."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, get_args

from compiler.declared import UNSERVED, Flag, Use
from compiler.errors import OptionError, suggestion
from compiler.ir.ranks import Parallelism

Precision = Literal["auto", "fp16", "bf16", "mixed", "mixed_bf16", "cube", "cube_bf16", "cube_fp32_out", "origin"]
PRECISIONS: tuple[str, ...] = get_args(Precision)
ATC_PRECISIONS = {
    "force_fp16": "fp16",
    "must_keep_origin_dtype": "origin",
    "allow_fp32_to_fp16": "cube",
    **dict.fromkeys(("force_fp32", "cube_fp16in_fp32out"), "cube_fp32_out"),
    **dict.fromkeys(("allow_mix_precision", "allow_mix_precision_fp16", "mixed_float16"), "mixed"),
    **dict.fromkeys(("allow_mix_precision_bf16", "mixed_bfloat16"), "mixed_bf16"),
    "allow_fp32_to_bf16": "cube_bf16",
}
PARTITIONERS = ("rules", "cost")
MAX_COMPUTE_STREAMS = 64

Names = tuple[str, ...]


def require_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise OptionError(f"{value!r} is not a valid {option}.{suggestion(str(value), choices)}")


@dataclass(frozen=True, slots=True)
class Options:
    """What shapes a plan, beside the model and the chip."""

    tp: Annotated[
        int, Flag("Chips over which each layer is cut.", spellings=("--tp", "--tensor-parallel-size", "-tp"))
    ] = 1
    pp: Annotated[int, Flag("Pipeline stages.", spellings=("--pp", "--pipeline-parallel-size", "-pp"))] = 1
    dp: Annotated[
        int,
        Flag("Data-parallel ranks, each with a batch of its own.", spellings=("--dp", "--data-parallel-size", "-dp")),
    ] = 1
    ep: Annotated[bool, Flag("Spread whole experts over tp x dp.", spellings=("--ep", "--enable-expert-parallel"))] = (
        False
    )
    ulysses_degree: Annotated[
        int, Flag("A denoiser's chips that share tokens, and in attention heads.", use=UNSERVED)
    ] = 1
    ring_degree: Annotated[int, Flag("Its chips that share tokens, and pass keys round a ring.", use=UNSERVED)] = 1
    cfg_parallel: Annotated[bool, Flag("Each of its two passes of guidance has half the chips.", use=UNSERVED)] = False
    system: Annotated[
        str | None,
        Flag("The servers and their links.", "NAME|FILE", reads_file=True, shown_default="the chip's usual server"),
    ] = None

    precision: Annotated[
        Precision,
        Flag(
            "The dtype to compute in.",
            spellings=("--precision", "--precision-mode", "--precision-mode-v2"),
            aliases=ATC_PRECISIONS,
        ),
    ] = "auto"
    """`auto` follows the graph's `info.auto_precision`."""
    keep_dtype: Annotated[
        Names,
        Flag(
            "A layer that keeps the model's own dtype, or atc's list of them.", "NAME|FILE", UNSERVED, reads_file=True
        ),
    ] = ()
    customize_dtypes: Annotated[
        str | None, Flag("atc's list of layers with the dtypes to compute in.", "FILE", UNSERVED, reads_file=True)
    ] = None
    modify_mixlist: Annotated[
        str | None, Flag("atc's changes to the lists of mixed precision.", "FILE", reads_file=True)
    ] = None
    op_select_implmode: Annotated[
        Literal["high_precision", "high_performance"],
        Flag(
            "With `high_performance`, Sigmoid and Gelu are short polynomials.",
            use=UNSERVED,
            aliases={f"{mode}_for_all": mode for mode in ("high_precision", "high_performance")},
        ),
    ] = "high_precision"
    optypelist_for_implmode: Annotated[Names, Flag("Only these types take that mode.", "TYPE", UNSERVED)] = ()
    check_precision: Annotated[bool, Flag("Compare every layer with fp32; find those to keep in it.", use=UNSERVED)] = (
        False
    )

    opt_level: Annotated[
        Literal[3, 1],
        Flag("1 leaves out the optional passes.", spellings=("--opt-level", "--oo-level"), aliases={"o1": 1, "o3": 3}),
    ] = 3
    disable_passes: Annotated[
        Names, Flag("Switch off a pass from `npusim list passes`.", spellings=("--disable-pass",))
    ] = ()
    enable_passes: Annotated[Names, Flag("Switch on a pass.", spellings=("--enable-pass",))] = ()
    custom_passes: Annotated[tuple[Any, ...], Flag()] = ()
    fusion_switch_file: Annotated[
        str | None, Flag("atc's list of fusion rules to switch.", "FILE", reads_file=True)
    ] = None

    aipp: Annotated[bool, Flag("Inputs are 8-bit pixels, converted by the first convolution.", use=UNSERVED)] = False
    insert_op_conf: Annotated[
        str | None, Flag("atc's AIPP file: inputs are frames of 8-bit pixels.", "FILE", UNSERVED, reads_file=True)
    ] = None
    small_channel: Annotated[bool, Flag("Pad the first convolution's channels to 4, not 16.", use=UNSERVED)] = False
    input_fp16_nodes: Annotated[str | None, Flag("Inputs that arrive as fp16.", "NAME;...", UNSERVED)] = None
    out_nodes: Annotated[str | None, Flag("End an ONNX model at these nodes or tensors.", "NODE:0;...", UNSERVED)] = (
        None
    )
    output_type: Annotated[
        str | None, Flag("The dtype of all outputs, or 'NODE:0:FP16;...' for some.", "DTYPE", UNSERVED)
    ] = None

    aicore_num: Annotated[str | None, Flag("The most cores that a kernel may take.", "CUBE|VECTOR")] = None
    streams: Annotated[int, Flag("Compute streams.")] = 1
    partition: Annotated[
        Literal["rules", "cost"] | Callable[..., Any], Flag("Cut kernels by CANN's rules, or by predicted cost.")
    ] = "rules"
    cost_model: Annotated[str | None, Flag("A file from `npusim calibrate partition`.", "FILE", reads_file=True)] = None
    pin_cuts: Annotated[Names, Flag("End a kernel at this layer.", use=UNSERVED, spellings=("--pin-cut",))] = ()
    forbid_cuts: Annotated[
        Names, Flag("Keep this layer in one kernel with its readers.", use=UNSERVED, spellings=("--forbid-cut",))
    ] = ()

    gears: Annotated[tuple[Mapping[str, int], ...], Flag(use=UNSERVED)] = ()
    """Sizes, by symbol name, for which static plans are compiled."""
    reusable_inputs: Annotated[
        Names, Flag("An input that the plan may overwrite.", use=UNSERVED, spellings=("--reusable-input",))
    ] = ()
    allow_oversize: Annotated[bool, Flag("Time a model that exceeds the chip's memory.")] = False
    dump_passes: Annotated[
        str | None, Flag("Write the graph after each pass, as text and ONNX.", "DIR", Use.COMPILE | Use.RUN)
    ] = None

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(
            self.tp, self.pp, self.dp, self.ep, self.ulysses_degree, self.ring_degree, 1 + self.cfg_parallel
        )

    @property
    def treats_layers_alike(self) -> bool:
        """Whether equal layers are sure to be compiled alike, so that a few can stand for the rest."""
        names_layers = self.keep_dtype or self.customize_dtypes or self.pin_cuts or self.forbid_cuts or self.output_type
        sees_all = self.custom_passes or self.partition != "rules" or self.dump_passes is not None
        return not (names_layers or sees_all)

    def __post_init__(self) -> None:
        _ = self.parallelism  # which checks itself
        if self.check_precision and self.parallelism.chips > 1:
            raise OptionError("--check-precision runs on one chip. Leave out --tp, --pp and --dp for the check.")
        require_choice("precision", self.precision, PRECISIONS)
        if not callable(self.partition):
            require_choice("partitioner", self.partition, PARTITIONERS)
        if self.opt_level not in (1, 3):
            raise OptionError(f"The optimisation level must be 1 or 3, not {self.opt_level!r}.")
        if not hasattr(self.streams, "__index__") or not 1 <= self.streams <= MAX_COMPUTE_STREAMS:
            raise OptionError(f"The number of streams must be from 1 to {MAX_COMPUTE_STREAMS}, not {self.streams!r}.")


class Decision(NamedTuple):
    """One thing that a pass did, or declined to do."""

    stage: str
    rule: str
    applied: bool
    layers: tuple[str, ...]
    detail: str = ""


@dataclass(slots=True)
class Log:
    decisions: list[Decision] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
