"""A server's vision tower: what it launches for a step's pictures, and the memory that it takes."""

from functools import lru_cache
from typing import NamedTuple

from compiler.driver import Compiler
from compiler.ir import TensorRole, ceil_div
from compiler.ir.ranks import Parallelism, Shard
from compiler.options import Options
from compiler.target import Chip
from compiler.target.system import System
from compiler.timing.collectives import Collective, estimate_us
from npusim.host.alone import run_alone, shared_lowering, timed
from npusim.serving.probes import Sample
from workloads.llm import Decoder
from workloads.llm.blocks import Tower
from workloads.llm.layouts import beside
from workloads.llm.pictures import most_tokens, picture_of
from workloads.llm.tower import build_tower


class Seeing(NamedTuple):
    decoder: Decoder
    tower: Tower
    chip: Chip
    system: System
    options: Options
    tp: int
    deals_pictures: bool
    """Each rank has the whole tower, and encodes some of the pictures."""
    size: str

    def budget(self, step_tokens: int) -> int:
        """The tokens that it makes in a step, and keeps until they are read. The largest picture always fits."""
        return max(step_tokens, most_tokens(self.tower))

    def sample(self, pictures: int) -> Sample:
        """One and two are simulated. Each further one adds what the second did."""
        own = ceil_div(pictures, self.tp) if self.deals_pictures else pictures
        one = _sample(self, 1)
        found = one if own == 1 else Sample(*(a + (own - 1) * (b - a) for a, b in zip(one, _sample(self, 2))))
        if not self.deals_pictures or self.tp == 1:
            return found
        gathered = Collective("all_gather", tuple(range(self.tp)), self.tp * own * self._tokens() * self._token_bytes())
        link_us = estimate_us(gathered, self.system, self.chip)
        return found._replace(time_us=found.time_us + link_us, link_us=link_us, collectives=1)

    def weight_bytes(self) -> int:
        return _weight_bytes(self)

    def working_bytes(self, step_tokens: int, has_pictures: bool) -> int:
        """Its cache; and if it is used, the activations of a whole budget, for which the engine leaves room."""
        each = _sample(self, 1).working_bytes / self._tokens() if has_pictures else 0
        return int(self.budget(step_tokens) * (self._token_bytes() + each))

    def shard(self) -> Shard:
        return Shard(beside(self.tower.body, Parallelism(1 if self.deals_pictures else self.tp)))

    def _tokens(self) -> int:
        return picture_of(self.tower, self.size).tokens

    def _token_bytes(self) -> int:
        return self.decoder.dtype.nbytes(self.decoder.hidden * (1 + len(self.tower.tapped_layers)))


@lru_cache(64)
def _weight_bytes(seeing: Seeing) -> int:
    graph = build_tower(seeing.decoder, picture_of(seeing.tower, "1x1"), 1, seeing.shard())
    return sum(tensor.nbytes for tensor in graph.tensors() if tensor.role is TensorRole.PARAMETER)


@lru_cache(64)
def _sample(seeing: Seeing, pictures: int) -> Sample:
    graph = build_tower(seeing.decoder, picture_of(seeing.tower, seeing.size), pictures, shard := seeing.shard())
    plan = Compiler(seeing.chip, seeing.options, seeing.system, shared_lowering(seeing.chip)).rank(
        graph, estimates=False
    )
    working = timed(run_alone(plan, seeing.system, shard.parallelism.chips), seeing.chip)
    links_us = [time_us for record, time_us in working if record.kind == "collective"]
    return Sample(
        sum(time_us for _, time_us in working),
        sum(links_us),
        kernels=len(working) - len(links_us),
        collectives=len(links_us),
        working_bytes=plan.memory.working_bytes,
    )
