"""What a user asks of `capacity`, checked before anything is simulated."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from compiler.declared import checked, options_of
from compiler.errors import OptionError
from compiler.target import load_chip
from npusim.serving.launch.hub import is_hub_name
from npusim.serving.launch.resolving import SCRIPTS, resolved
from npusim.serving.load import accepted, requests_of
from npusim.serving.search.limits import Limits
from npusim.serving.search.loads import longest_tokens
from npusim.serving.search.space import Space


class Question(NamedTuple):
    spaces: list[Space]
    """One for each kind of chip."""
    limits: Limits
    requests: int
    hub_name: str | None
    scripts: Sequence[str]

    @property
    def model(self) -> str:
        return self.spaces[0].base.decoder.name

    @property
    def soc(self) -> str:
        return ", ".join(space.base.chip.name for space in self.spaces)


def question_of(model: Any, options: Mapping[str, Any]) -> Question:
    given = {name: value for name, value in options.items() if value is not None}
    asked = {name: given.pop(name) for name in options_of(Limits) if name in given}
    if "chips" in asked and "max_chips" in asked:
        raise OptionError("--chips fixes the chips, so leave --max-chips out.")
    limits, socs = checked(Limits, asked), _listed(given.pop("soc", None))
    prices = {load_chip(soc).name: _price(soc, value) for soc, value in limits.price.items()}
    found, keywords = resolved(model, given)
    spaces = [Space(os.fspath(found), keywords | ({"soc": soc} if soc else {}), None, False) for soc in socs]
    serving = spaces[0].base.serving
    sent = requests_of(serving)
    requests = accepted(sent, serving)
    if rejected := sum(bool(request.output_tokens) for request in sent) - len(requests):
        raise OptionError(f"Any server would reject {rejected:,} of the requests. Raise --max-model-len.")
    if limits.tpot_ms and all(request.output_tokens == 1 for request in requests):
        raise OptionError("Every answer has one token, so there is no TPOT to limit. Leave --tpot-ms out.")
    if serving.prefill and limits.pools == "one":
        raise OptionError("--pools one has no prefill pool, so leave the options of one out.")
    length = {"max_model_len": serving.max_model_len or longest_tokens(serving, requests)}
    spaces = [
        Space(space.model, {**space.keywords, **length}, _price_of(space, prices), limits.whole_servers)
        for space in spaces
    ]
    names = [space.base.chip.name for space in spaces]
    if unused := sorted(prices.keys() - set(names)):
        raise OptionError(f"--price names {unused[0]}, which is not searched. Add it to --soc.")
    if len(set(names)) < len(names):
        raise OptionError("--soc names one chip twice.")
    pools = "split" if serving.prefill else limits.pools
    limits = replace(limits, pools=pools, price=prices, max_chips=limits.chips or limits.max_chips)
    _check_any_servers(spaces, limits)
    scripts = given.get(SCRIPTS, ())
    paths = [scripts] if isinstance(scripts, str | os.PathLike) else scripts
    return Question(spaces, limits, len(sent), model if is_hub_name(model) else None, [str(own) for own in paths])


def _listed(soc: Any) -> list[Any]:
    if isinstance(soc, str) and not os.path.exists(soc):
        return [name.strip() for name in soc.split(",") if name.strip()] or [soc]
    return list(soc) if isinstance(soc, list | tuple) and soc else [soc]


def _price(soc: str, value: Any) -> float:
    try:
        if 0 < (price := float(value)) < math.inf:
            return price
    except (TypeError, ValueError):
        pass
    raise OptionError(f"The price of {soc} must be a plain number above 0, not '{value!s:.40}'.")


def _price_of(space: Space, prices: Mapping[str, float]) -> float | None:
    name = space.base.chip.name
    if prices and name not in prices:
        raise OptionError(f"{name} has no price. Add --price {name}=PER_CHIP_HOUR.")
    return prices.get(name)


def _check_any_servers(spaces: Sequence[Space], limits: Limits) -> None:
    counts = [limits.chips] if limits.chips else range(1, limits.max_chips + 1)
    asked = f"{'exactly' if limits.chips else 'at most'} {limits.max_chips} chips"
    for space in spaces:
        base = space.base
        if not any(map(space.allows, counts)):
            size = base.system.chips_per_server
            raise OptionError(f"A server of {base.system.name} has {size} chips, so no whole ones have {asked}.")
        if limits.pools != "split":
            exists = any(any(space.servers("server", chips)) for chips in counts if space.allows(chips))
        else:
            sizes = range(1, limits.max_chips)
            prefill, decode = (
                {own for own in sizes if any(space.servers(role, own))} for role in ("prefill", "decode")
            )
            exists = any(chips - own in decode for chips in counts if space.allows(chips) for own in prefill)
        if not exists:
            pools = " in two pools" * (limits.pools == "split")
            raise OptionError(f"No layout of {base.decoder.name} with the sizes that are given has {asked}{pools}.")
