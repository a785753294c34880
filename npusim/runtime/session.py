"""A session: one simulated chip, with the calling program as its host."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from compiler.frontends.builder.spelling import to_dtype
from compiler.ir import ND, DType, Format
from compiler.options import require_choice
from compiler.passes.formats import blocked
from compiler.plan.file import load_plan
from compiler.plan.plan import Plan
from compiler.target import DEFAULT_CHIP, Chip, load_chip
from npusim.host.values.inputs import as_array
from npusim.runtime.errors import ArgumentError
from npusim.runtime.executor import Executor
from npusim.runtime.model import Model
from npusim.runtime.state import BLOCKING_STREAM, SessionState
from npusim.runtime.streams import Event, Stream
from npusim.runtime.tensors import Description, DeviceTensor, HostTensor, allocate, copy

if TYPE_CHECKING:
    from npusim.runs.result import Result


class Session:
    """Simulated time passes only in its calls. With `values=False`, tensors hold no data and work is only timed."""

    def __init__(
        self,
        soc: str | os.PathLike[str] | Chip = DEFAULT_CHIP,
        *,
        overrides: Mapping[str, Any] | None = None,
        fidelity: str = "fast",
        values: bool = True,
    ) -> None:
        require_choice("fidelity", fidelity, ("fast", "exact"))
        chip = load_chip(soc, overrides)
        self._options = {"fidelity": fidelity, "values": bool(values)}
        self.state = SessionState(chip, "exact" if fidelity == "exact" else "fast", values)

    @property
    def now_us(self) -> float:
        """The host's clock."""
        return self.state.device.now_us

    @property
    def allocated_bytes(self) -> int:
        return self.state.allocated_bytes

    def host_tensor(
        self, values: Any, dtype: Any = None, *, format: str = "ND", pinned: bool = False, name: str | None = None
    ) -> HostTensor:
        """A host tensor with its own copy of the values, converted at once to the dtype and format."""
        array = as_array(values, "A host tensor's values")
        tensor = self.empty_host(array.shape, dtype or DType.of(array.dtype), format=format, pinned=pinned, name=name)
        tensor.write(array)
        return tensor

    def device_tensor(
        self, values: Any, dtype: Any = None, *, format: str = "ND", name: str | None = None
    ) -> DeviceTensor:
        """A device tensor with the values, by a blocking copy from pageable memory."""
        host = self.host_tensor(values, dtype, format=format, name=name)
        tensor = allocate(self.state, host.description, host.name)
        copy(tensor, host, BLOCKING_STREAM)
        return tensor

    def empty_host(
        self, shape: Sequence[int], dtype: Any, *, format: str = "ND", pinned: bool = False, name: str | None = None
    ) -> HostTensor:
        return HostTensor(self.state, _description(shape, dtype, format, self.state.chip), pinned, name)

    def empty(self, shape: Sequence[int], dtype: Any, *, format: str = "ND", name: str | None = None) -> DeviceTensor:
        """A device tensor. It reads as zeros until it is written."""
        return allocate(self.state, _description(shape, dtype, format, self.state.chip), name)

    def workspace(self, nbytes: int) -> DeviceTensor:
        return self.empty([nbytes], DType.UINT8, name="workspace")

    def stream(self) -> Stream:
        return Stream(self.state)

    def event(self, name: str | None = None) -> Event:
        return Event(self.state, name)

    def executor(self) -> Executor:
        return Executor(self.state)

    def load(self, plan: Plan | str | os.PathLike[str]) -> Model:
        """Give a compiled plan, or a plan file, its memory, and copy its weights over."""
        plan = load_plan(plan) if isinstance(plan, str | os.PathLike) else plan
        if not isinstance(plan, Plan):
            raise ArgumentError(f"A session loads a plan, not a {type(plan).__name__}. Make one with npusim.compile.")
        chip = self.state.chip
        if any(getattr(plan.chip, part) != getattr(chip, part) for part in ("cores", "core", "cube_depth", "features")):
            raise ArgumentError(
                f"The plan was tiled for the cores of {plan.chip.name}, and those of this session's {chip.name} "
                "differ. Compile it with the session's soc and overrides."
            )
        return Model(self.state, plan)

    def host_work(self, name: str, duration_us: float) -> None:
        """The host spends time on something else, such as decoding an image, while the device runs on."""
        if not hasattr(duration_us, "__float__") or not 0 <= duration_us < math.inf:
            raise ArgumentError(f"Host work takes a finite time of 0 us or more, not {duration_us!r}.")
        self.state.call(self.state.host.work(str(name), float(duration_us)))

    def synchronize(self) -> None:
        """Block the host until every stream is idle."""
        self.state.hazards.host_waits_for_streams()
        self.state.call(self.state.host.synchronize())

    def result(self, name: str = "session") -> Result:
        """Synchronise, and return all that has run, with the tables, run folder and trace that a model's run has."""
        from npusim.runs.result import result_of

        self.synchronize()
        device = self.state.device
        events = self.state.cluster.simulation_events
        return result_of(device.timeline, self.state.chip, name=name, simulation_events=events, options=self._options)


def _description(shape: Sequence[int], dtype: Any, format: str, chip: Chip) -> Description:
    try:
        dims = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))  # type: ignore[arg-type]
    except TypeError:
        dims = (-1,)
    if min(dims, default=0) < 0:
        raise ArgumentError(f"A shape must be whole numbers of 0 or more, not {shape!r}.")
    dtype, format = to_dtype(dtype), str(format).upper()
    require_choice("format", format, tuple(Format))
    if format != Format.ND and len(dims) < 2:
        raise ArgumentError(f"{format} needs two axes or more, not the shape {list(dims)}.")
    return Description(
        dtype, tuple(map(int, dims)), ND if format == Format.ND else blocked(Format(format), dtype, chip)
    )
