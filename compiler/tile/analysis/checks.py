"""Mistakes that show in the addresses that a kernel touches, and which parameters it reads and writes."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from compiler.tile.analysis.dataflow import Access, Dataflow, Storage, meet_across
from compiler.tile.analysis.regions import Region, TooIntricate, first_gap, first_overlap
from compiler.tile.errors import KernelError, Place
from compiler.tile.ranges import Counter
from compiler.tile.statements import Parameter, Trace, read_variables, written_variables

MOST_PAIRS = 100_000
"""Of a tensor's reads and writes; with more, only the order within it goes unchecked."""
_OUTPUT_NAME = re.compile(r"(^|_)(out|output|result|dst)s?\d*(_|$)", re.IGNORECASE)
_HOW_TO_WRITE = "Write it with `{0}[:] = ...` or assemble; `{0} = ...` only renames."


class Roles(NamedTuple):
    """A parameter that is changed in place is both an input and an output."""

    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    warnings: tuple[str, ...]


def check(trace: Trace, flow: Dataflow, rebound: Mapping[str, Place], blank: Collection[str]) -> Roles:
    """`rebound` has the parameters whose names the kernel assigns to, and `blank` those that are given as shapes."""
    checker = _Checker(flow, blank)
    if flow.overruns:
        raise flow.overruns[0]
    inputs, outputs = set(), set()
    for storage, accesses in flow.by_storage().items():
        writes = [access for access in accesses if access.writes]
        reads = [access for access in accesses if not access.writes]
        if not (storage.parameter or storage.is_declared) and len(writes) < 2:
            continue
        if not (reads or storage.parameter or storage in flow.passed_on):
            checker.lost_write(writes)
        with checker.trying(storage):
            checker.parallel_writes(storage, writes)
        if x := storage.parameter:
            outputs |= {x.number} if writes else set()
            inputs |= {x.number} if not writes or checker.keeps_values(storage, reads, writes) else set()
        elif storage.is_declared:
            with checker.trying(storage):
                checker.local_reads(storage, reads, writes)
    if flow.uses_data:  # other data may take branches that these did not
        skipped = written_variables(trace.body) - outputs
        inputs |= skipped | (read_variables(trace.body) - outputs)
        outputs |= skipped & {x.number for x in trace.parameters} if outputs else set()
    for x in trace.parameters:
        if x.number not in inputs | outputs and not x.in_place:
            if x.name in rebound or _OUTPUT_NAME.search(x.name) or (not outputs and x is trace.parameters[-1]):
                message = f"the output '{x.name}' is never written. {_HOW_TO_WRITE.format(x.name)}"
                raise KernelError(message, rebound.get(x.name, trace.place))
            checker.warnings.append(f"{trace.place}: '{x.name}' is neither read nor written.")
    if not outputs:
        name = trace.parameters[-1].name if trace.parameters else "out"
        message = f"the kernel's output is never written. {_HOW_TO_WRITE.format(name)}"
        raise KernelError(message, rebound.get(name, trace.place))
    checker.plain_copy()
    read, written = (tuple(x for x in trace.parameters if x.number in numbers) for numbers in (inputs, outputs))
    return Roles(read, written, tuple(dict.fromkeys((*trace.warnings, *flow.warnings, *checker.warnings))))


class _Checker:
    def __init__(self, flow: Dataflow, blank: Collection[str]) -> None:
        self.flow, self.blank = flow, blank
        self.warnings: list[str] = []

    @contextmanager
    def trying(self, storage: Storage) -> Iterator[None]:
        try:
            yield
        except TooIntricate:
            self.warnings.append(f"{storage.place}: the accesses to '{storage.name}' are too irregular to check.")

    def lost_write(self, writes: Sequence[Access]) -> None:
        """A window of a parameter becomes a copy when it is written to. If nothing reads that, the write is lost."""
        if (node := writes[0].node) and node.operation.op == "TensorMove" and not writes[0].storage.is_declared:
            for x in self.flow.accesses:
                if x.node is node and not x.writes and (source := x.storage.parameter):
                    message = f"'{source.name}' is never written by this: a view or a reshape is a copy."
                    remedy = f"Assemble into '{source.name}' itself, or reshape it with inplace=True."
                    raise KernelError(f"{message} {remedy}", writes[-1].place)

    def parallel_writes(self, storage: Storage, writes: Sequence[Access]) -> None:
        known = [] if self.flow.guessed else [access for access in writes if access.is_known and not access.adds]
        promised = [access for access in known if access.parallel]
        for access in promised:
            for counter in access.scope:
                self._across(storage, [access], counter)
        self._apart(storage, [(access, access, access.regions()) for access in promised])
        by_counter: dict[Counter, list[Access]] = {}
        for access in known:
            for counter in access.scope:
                by_counter.setdefault(counter, []).append(access)
        families: dict[object, list[tuple[object, Access, list[Region]]]] = {}
        for counter, accesses in by_counter.items():
            if counter.parallel:
                self._across(storage, accesses, counter)
                outer = dict.fromkeys(accesses[0].counters[: counter.depth], (0, 1))
                families.setdefault(counter.family, []).extend((counter, x, x.regions(outer)) for x in accesses)
        for parts in families.values():
            self._apart(storage, parts)

    def _across(self, storage: Storage, writes: Sequence[Access], counter: Counter) -> None:
        if counter.count > 1 and (address := meet_across(writes, writes, counter)) is not None:
            raise _overlap(storage, address, "by different trips", _touching(writes, address)[-1].place)

    def _apart(self, storage: Storage, parts: Sequence[tuple[object, Access, list[Region]]]) -> None:
        if (address := first_overlap((tag, region) for tag, _, found in parts for region in found)) is not None:
            first, *_, last = _touching([access for _, access, _ in parts], address)
            by = "by different trips" if first.place == last.place else f"here and at line {first.place.line}"
            raise _overlap(storage, address, by, last.place)

    def local_reads(self, storage: Storage, reads: Sequence[Access], writes: Sequence[Access]) -> None:
        if writes and self.flow.guessed:
            return
        if found := _early_read([access for access in reads if not writes or _is_certain(access)], writes):
            read, address = found
            raise KernelError(
                f"read of unwritten data: element {_element(storage, address)} of {_named(storage)}, declared at line "
                f"{storage.place.line}, has not been written. Write it first, or start from zeros() or full().",
                read.place,
            )

    def keeps_values(self, storage: Storage, reads: Sequence[Access], writes: Sequence[Access]) -> bool:
        """Whether a parameter that is written also needs the values that it came with."""
        assert storage.parameter
        if storage.parameter.in_place or self.flow.guessed or any(x.adds or not x.is_known for x in writes):
            return True
        with self.trying(storage):
            if found := _early_read(reads, writes):
                if writes[0].order < reads[0].order and _is_certain(found[0]):
                    where = f"element {_element(storage, found[1])} of '{storage.name}'"
                    self.warnings.append(f"{found[0].place}: {where} is read unwritten, so it is the caller's value.")
                return True
            gap = first_gap([Region(0, storage.elements)], _regions(writes))
            if gap is None:
                return False
            output = f"the output '{storage.name}', of shape {list(storage.shape)},"
            message = f"element {_element(storage, gap)} of {output} is never written"
            is_blank = storage.name in self.blank
            rest = "is zero" if is_blank else "keeps the caller's value"
            remedy = f"Check the loops and offsets; if that is meant, say so with jit(in_place=['{storage.name}'])"
            self.warnings.append(f"{writes[-1].place}: {message}, so it {rest}. {remedy}.")
            return not is_blank
        return True

    def plain_copy(self) -> None:
        """A kernel meant to move axes can be wrong and still fit, where the axes are equally long."""
        reads, writes = ([x for x in self.flow.accesses if x.writes is kind] for kind in (False, True))
        if len(reads) == len(writes) and all(node.operation.op == "TensorMove" for node in self.flow.nodes):
            pairs = [(read.variable, write.variable) for read, write in zip(reads, writes)]
            if all((a.base, a.strides, a.storage.shape) == (b.base, b.strides, b.storage.shape) for a, b in pairs):
                self.warnings.append(
                    f"{writes[0].place}: every tile goes back to the offsets that it came from, so "
                    f"'{writes[0].storage.name}' is a plain copy of '{reads[0].storage.name}' and no axis moves."
                )


def _is_certain(read: Access) -> bool:
    return read.is_known and read.variable.is_exact


def _early_read(reads: Sequence[Access], writes: Sequence[Access]) -> tuple[Access, int] | None:
    """A read of an address that is never written, or not yet in the first, second or last trip of each loop."""
    everything = _regions(writes)
    reads = [read for read in reads if not read.maker]
    if first_gap(_regions(reads), everything) is not None:
        return next((read, gap) for read in reads if (gap := first_gap(read.regions(), everything)) is not None)
    for read in reads if len(reads) * len(writes) <= MOST_PAIRS else reads[:1]:
        samples = [sorted({0, min(1, counter.count - 1), counter.count - 1}) for counter in read.scope]
        for trip in itertools.product(*samples):
            now = {counter: (at, 1) for counter, at in zip(read.scope, trip)}
            earlier = [region for write in writes for region in _written_before(write, read, now)]
            if (gap := first_gap(read.regions(now), earlier)) is not None:
                return read, gap
    return None


def _written_before(write: Access, read: Access, now: Mapping[Counter, tuple[int, int]]) -> Iterator[Region]:
    same: dict[Counter, tuple[int, int]] = {}
    for counter in itertools.takewhile(now.__contains__, write.scope):
        if now[counter][0]:
            yield from write.regions({**same, counter: (0, now[counter][0])})
        same[counter] = now[counter]
    if write.order < read.order:
        yield from write.regions(same)


def _regions(accesses: Sequence[Access]) -> list[Region]:
    return [region for access in accesses for region in access.regions()]


def _touching(accesses: Sequence[Access], address: int) -> list[Access]:
    return [access for access in accesses if first_gap([Region(address, 1)], access.regions()) is None]


def _element(storage: Storage, address: int) -> list[int]:
    return list(map(int, np.unravel_index(address % storage.elements, storage.shape)))


def _named(storage: Storage) -> str:
    return storage.name if " " in storage.name else f"'{storage.name}'"


def _overlap(storage: Storage, address: int, by: str, place: Place) -> KernelError:
    return KernelError(
        f"overlapping parallel writes: element {_element(storage, address)} of {_named(storage)} is written {by}. "
        "Make the tiles disjoint, or drop parallel=True so that the writes keep their order.",
        place,
    )
