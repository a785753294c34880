"""The three copies of CANN's single-op layer. Each keeps its executor out of the launch cache, and from repeating."""

from npusim.runtime.errors import ArgumentError, InternalError, NullError
from npusim.runtime.executor import Executor
from npusim.runtime.state import BLOCKING_STREAM
from npusim.runtime.streams import too_small
from npusim.runtime.tensors import MAX_BYTES, DeviceTensor, HostTensor, Tensor, allocate, copy


def copy_to_npu(source: HostTensor, executor: Executor) -> DeviceTensor:
    """Record a copy into a new workspace tensor. The host stages the values when the executor runs."""
    _require_on_host(source, executor, "copy_to_npu")
    executor.note_copy()
    fits = source.nbytes <= MAX_BYTES
    destination = executor.carve(source.description, f"{source.name} on device", None if fits else 0)

    def launch(stream: int) -> None:
        if not fits:
            raise InternalError(_overflow(source))
        copy(destination, source, stream, staged=True)

    executor.launches.append(launch)
    return destination


def copy_to_npu_sync(source: HostTensor, executor: Executor) -> DeviceTensor:
    """Copy at once, blocking the host and using no stream, into a new allocation that the caller must free."""
    _require_on_host(source, executor, "copy_to_npu_sync")
    if source.nbytes > MAX_BYTES:
        raise NullError(_overflow(source))
    state = executor.state
    state.hazards.host_touches(source.touch("copy_to_npu_sync", False))
    executor.note_copy()
    destination = allocate(state, source.description, f"{source.name} on device")
    copy(destination, source, BLOCKING_STREAM)
    return destination


def copy_npu_to_npu(source: DeviceTensor, destination: DeviceTensor, executor: Executor) -> None:
    """Record a copy of the source's bytes. Dtypes and shapes are not compared."""
    _require_executor(executor)
    for tensor, role in ((source, "The source"), (destination, "The destination")):
        if isinstance(executor.state.own(tensor, Tensor, role), HostTensor):
            raise InternalError(f"{role} of copy_npu_to_npu, '{tensor.name}', is on the host. Use Stream.copy.")
        tensor.require_live("copy_npu_to_npu")
    executor.note_copy()

    def launch(stream: int) -> None:
        for tensor in (source, destination):
            if tensor.nbytes > MAX_BYTES:
                raise InternalError(_overflow(tensor))
        if source.nbytes > destination.nbytes:
            raise InternalError(too_small(source, destination))
        copy(destination, source, stream)

    executor.launches.append(launch)


def _require_executor(executor: Executor | None) -> None:
    if not isinstance(executor, Executor):
        raise (NullError if executor is None else ArgumentError)("The last argument must be a session.executor().")
    executor.require_open()


def _require_on_host(source: Tensor, executor: Executor, call: str) -> None:
    _require_executor(executor)
    if not isinstance(executor.state.own(source, Tensor, f"The source of {call}"), HostTensor):
        raise NullError(f"The source of {call}, '{source.name}', is on the device. Use copy_npu_to_npu.")
    source.require_live(call)


def _overflow(tensor: Tensor) -> str:
    return f"The size of '{tensor.name}', {tensor.dtype}{list(tensor.shape)}, overflows 64 bits."
