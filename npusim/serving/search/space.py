"""The servers that could be set up on one kind of chip. What the user has given is kept, and the rest is searched."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from compiler.ir.ranks import Parallelism
from npusim.serving.deployment import Deployment
from npusim.serving.keywords import split_keywords
from npusim.serving.options import PREFILL_PREFIX
from workloads.llm import layouts_of

_DRAFTS = (0, 1, 3)
_SIZES = ("tp", "pp", "dp", "ep")


class Servers(NamedTuple):
    """Equal servers, which make up one pool."""

    role: str
    layout: Parallelism
    replicas: int
    drafts: int

    @property
    def chips(self) -> int:
        return self.layout.chips * self.replicas


Setup = tuple[Servers, ...]
"""One pool, or one that prefills and one that decodes."""


@dataclass(frozen=True, eq=False)
class Space:
    model: str
    keywords: Mapping[str, Any]
    """The user's, with this chip."""
    price: float | None
    whole_servers: bool

    def deployed(self, chosen: Mapping[str, Any]) -> Deployment:
        return Deployment.of(self.model, *split_keywords({**self.keywords, **chosen}))

    @cached_property
    def base(self) -> Deployment:
        return self.deployed(self.least_drafting)

    @property
    def least_drafting(self) -> dict[str, Any]:
        """What a drafter that is named without a number of drafts needs, until the search gives one."""
        is_named = "speculative_method" in self.keywords or "draft_model" in self.keywords
        return self._drafting(1) if is_named and "num_speculative_tokens" not in self.keywords else {}

    @cached_property
    def drafts(self) -> tuple[int, ...]:
        """Searched if the model has a predictor of its own, or the user has named another drafter."""
        if "num_speculative_tokens" in self.keywords:
            return (self.base.serving.num_speculative_tokens,)
        return _DRAFTS if self.base.model.predictor or self.least_drafting else (0,)

    def cost(self, chips: int) -> float:
        return round(chips * (self.price or 1), 9)

    def allows(self, chips: int) -> bool:
        return not self.whole_servers or chips % self.base.system.chips_per_server == 0

    def servers(self, role: str, chips: int) -> Iterator[Servers]:
        """All of exactly so many chips. Without experts, data-parallel ranks do what replicas would."""
        fixed = self._fixed(role)
        has_replicas = self.base.model.has_experts or "dp" in fixed or "router" in self.keywords
        counts = [fixed["replicas"]] if "replicas" in fixed else range(1, chips + 1) if has_replicas else [1]
        for replicas in (count for count in counts if chips % count == 0):
            for layout in self._layouts(chips // replicas):
                if all(getattr(layout, name) == fixed[name] for name in _SIZES if name in fixed) and self._packs(
                    layout
                ):
                    can_draft = layout.pp == 1 or len(self.drafts) == 1  # vLLM 0.23 drafts in no pipeline
                    yield from (Servers(role, layout, replicas, own) for own in (self.drafts if can_draft else (0,)))

    def keywords_of(self, setup: Setup) -> dict[str, Any]:
        keywords = self._drafting(setup[0].drafts) if len(self.drafts) > 1 else {}
        for servers in setup:
            own = servers.layout.of_decoder | {"replicas": servers.replicas}
            keywords |= {PREFILL_PREFIX * (servers.role == "prefill") + name: value for name, value in own.items()}
        if [servers.role for servers in setup] == ["decode"]:
            keywords[PREFILL_PREFIX + "replicas"] = 1  # which makes it a decode pool
        return keywords

    def kind(self, servers: Servers) -> Servers:
        """The same for all that differ only in their number of independent ranks."""
        layout = servers.layout if self.base.model.has_experts else replace(servers.layout, dp=1)
        return servers._replace(layout=layout, replicas=1)

    def is_too_small(self, servers: Servers) -> bool:
        """Whether the weights alone would fill its chips."""
        room = self.kind(servers).layout.chips * self.base.chip.dram.usable_bytes
        return self._weight_bytes > room and not self.base.settings.options.allow_oversize

    @cached_property
    def _layouts(self) -> Callable[[int], list[Parallelism]]:
        return cache(partial(layouts_of, self.base.model))

    @cached_property
    def _weight_bytes(self) -> int:
        return self.base.model.weight_bytes()

    @staticmethod
    def _drafting(drafts: int) -> dict[str, Any]:
        return {"num_speculative_tokens": drafts} | (
            {} if drafts else {"speculative_method": None, "draft_model": None}
        )

    def _fixed(self, role: str) -> dict[str, Any]:
        """As in `serve`, a prefill pool has the decode pool's --tp unless it is told otherwise."""
        pool = self.base.pools.get(role, self.base)
        given = set(self.keywords) if role != "prefill" else {*self.base.asked.prefill, *self.keywords.keys() & {"tp"}}
        values = pool.layout.of_decoder | {"replicas": pool.serving.replicas}
        return {name: value for name, value in values.items() if name in given}

    def _packs(self, layout: Parallelism) -> bool:
        host = self.base.system.chips_per_server
        return not self.whole_servers or host % layout.chips == 0 or layout.chips % host == 0
