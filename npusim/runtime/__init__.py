"""Host programming against a simulated chip: tensors, streams, events, single ops and compiled plans."""

from npusim.runtime.copies import copy_npu_to_npu, copy_to_npu, copy_to_npu_sync
from npusim.runtime.errors import (
    ArgumentError,
    DeadlockError,
    ExecutionError,
    InternalError,
    NullError,
    OutOfMemoryError,
    RaceError,
    StatusError,
    UseAfterFreeError,
)
from npusim.runtime.executor import Executor
from npusim.runtime.model import Model
from npusim.runtime.session import Session
from npusim.runtime.streams import Event, Stream
from npusim.runtime.tensors import DeviceTensor, HostTensor

__all__ = [
    "ArgumentError",
    "DeadlockError",
    "DeviceTensor",
    "Event",
    "ExecutionError",
    "Executor",
    "HostTensor",
    "InternalError",
    "Model",
    "NullError",
    "OutOfMemoryError",
    "RaceError",
    "Session",
    "StatusError",
    "Stream",
    "UseAfterFreeError",
    "copy_npu_to_npu",
    "copy_to_npu",
    "copy_to_npu_sync",
]
