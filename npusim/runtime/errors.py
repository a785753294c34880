"""The runtime's errors. Each carries the status code that CANN's call would return."""

from collections.abc import Iterable

from compiler.errors import Error


class StatusError(Error):
    status: int

    def __init__(self, message: str, tasks: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.tasks = tuple(tasks)
        """The names of the tasks involved."""

    def __str__(self) -> str:
        return f"{self.args[0]} (status {self.status})"


class NullError(StatusError):
    """An argument is missing or destroyed, or CANN's call would return null."""

    status = 161001


class ArgumentError(StatusError):
    status = 161002


class InternalError(StatusError):
    """What CANN reports as an internal failure, though the caller's tensors are the cause."""

    status = 561000


class ExecutionError(StatusError):
    status = 361001


class OutOfMemoryError(ExecutionError):
    pass


class RaceError(ExecutionError):
    """Two tasks, or a task and the host, touch the same bytes in no fixed order, and one of them writes."""


class UseAfterFreeError(ExecutionError):
    pass


class DeadlockError(ExecutionError):
    """The host would wait for ever."""
