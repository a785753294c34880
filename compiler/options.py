"""What a user can ask of the compiler, and the record of what it decided."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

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


def require_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise OptionError(f"{value!r} is not a valid {option}.{suggestion(str(value), choices)}")


@dataclass(frozen=True, slots=True)
class Options:
    precision: Precision = "auto"
    """`auto` follows the graph's `info.auto_precision`."""
    keep_dtype: tuple[str, ...] = ()
    """Layers, or files that list them."""
    customize_dtypes: str | None = None
    modify_mixlist: str | None = None
    check_precision: bool = False
    opt_level: Literal[1, 3] = 3
    disable_passes: tuple[str, ...] = ()
    enable_passes: tuple[str, ...] = ()
    custom_passes: tuple[Any, ...] = ()
    fusion_switch_file: str | None = None
    aipp: bool = False
    insert_op_conf: str | None = None
    input_fp16_nodes: str | None = None
    out_nodes: str | None = None
    output_type: str | None = None
    aicore_num: str | None = None
    small_channel: bool = False
    streams: int = 1
    partition: str | Callable[..., Any] = "rules"
    cost_model: str | None = None
    pin_cuts: tuple[str, ...] = ()
    forbid_cuts: tuple[str, ...] = ()
    gears: tuple[Mapping[str, int], ...] = ()
    """Sizes, by symbol name, for which static plans are compiled."""
    reusable_inputs: tuple[str, ...] = ()
    """Inputs whose buffers the plan may overwrite."""
    allow_oversize: bool = False
    dump_passes: str | None = None
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: bool = False
    system: str | None = None
    """A preset or a file. None is the chip's usual server."""

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(self.tp, self.pp, self.dp, self.ep)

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
