"""Where points run: in this process, in local processes, or on a Dask cluster."""

import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import active_children, get_context, parent_process
from typing import Any, NamedTuple

from compiler.errors import OptionError
from npusim.batch.process import tune_process

_CONNECT_TIMEOUT_S = 10
_POINTS_IN_A_CLUSTER = 2048


class Place(NamedTuple):
    executor: Executor
    shared: Any
    """What stands for the shared argument in a call."""
    window: int
    """How many points to hand it at once."""
    watch: Callable[[], None] = lambda: None
    """Called while nothing finishes, to tell the user why."""


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Inline(Executor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*args, **kwargs))
        return future


class _Processes(ProcessPoolExecutor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        with _interrupt_deferred():  # a worker may start here, and cannot ignore Ctrl-C until it has imported npusim
            return super().submit(function, *args, **kwargs)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Ctrl-C waits for the end of the block. Processes that start in it inherit the mask, and so never get it."""
    if not hasattr(signal, "pthread_sigmask") or threading.current_thread() is not threading.main_thread():
        yield
        return
    came = []
    handler = signal.signal(signal.SIGINT, lambda *_: came.append(True))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGINT, handler)
    if came:
        signal.raise_signal(signal.SIGINT)


@contextmanager
def local(workers: int, shared: Any) -> Iterator[Place]:
    if not workers:
        yield Place(_Inline(), shared, 1)
        return
    others = set(active_children())
    executor = _Processes(workers, get_context("spawn"), _prepare_worker)
    try:
        yield Place(executor, shared, 2 * workers)
    except BaseException:
        for worker in set(active_children()) - others:
            worker.terminate()
        raise
    finally:
        executor.shutdown(cancel_futures=True)


@contextmanager
def cluster(address: str, shared: Any) -> Iterator[Place]:
    try:
        from distributed import Client
    except ImportError:
        raise OptionError("--scheduler needs Dask. Install npusim with its `cluster` extra.") from None
    logging.disable(logging.ERROR)  # Dask logs a traceback for each point that is cancelled
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OptionError(f"No Dask scheduler answers at '{address}': {error}. Check the address.") from None
    staffed: bool | None = None

    def watch() -> None:
        nonlocal staffed
        with suppress(OSError):  # a scheduler that is gone cancels the points, which tells the user
            before, staffed = staffed, bool(client.nthreads())
            if not staffed and before is not False:
                state = "has lost its last worker" if before else "has no workers yet"
                remedy = "Waiting for one. Ctrl-C keeps the finished points."
                print(f"The cluster at {address} {state}. {remedy}", file=sys.stderr, flush=True)

    try:
        watch()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # A task, not scattered data: the scheduler can make it again when the worker that held it dies.
            held = client.submit(_unwrap, _Wrapped(shared), pure=False)
        yield Place(client.get_executor(pure=False), held, _POINTS_IN_A_CLUSTER, watch)
    finally:
        client.close()


class _Wrapped:
    """Keeps Dask from searching a value for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _unwrap(wrapped: _Wrapped) -> Any:
    return wrapped.value


def _prepare_worker() -> None:
    """Ctrl-C is the parent's to handle, and a worker does not outlive a parent that was killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tune_process()

    def follow_parent() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
