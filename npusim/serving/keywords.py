"""The flat keywords of `serve`, sorted into those of the model and its chips, and those of the load and the engine."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from compiler.declared import Use, checked, flag_of, options_of
from compiler.errors import OptionError, suggestion
from compiler.target.values import flattened
from npusim.options.settings import Settings, options_for
from npusim.serving.options import ENGINE_PREFIX, PREFILL_PREFIX, SERVING_OPTIONS, Server, Serving

_RANDOM = ("random_input_len", "random_output_len", "random_range_ratio", "random_prefix_len", "num_prefixes")
_LAYOUT = ("tp", "pp", "dp", "ep")
_OF_ALL_POOLS = ("engine", "engine_overrides", "draft_model", "quantization", "ignored_options")
POOL_KEYWORDS = (*_LAYOUT, "replicas", *(name for name in options_of(Server) if name not in _OF_ALL_POOLS))
"""Those in which the prefill pool may differ."""


def split_keywords(keywords: Mapping[str, Any]) -> tuple[Settings, Serving]:
    given = {name: value for name, value in keywords.items() if value is not None}
    of_prefill = [PREFILL_PREFIX + name for name in POOL_KEYWORDS]
    known = [*SERVING_OPTIONS, *of_prefill, *(option.name for option in options_for(Use.SERVE))]
    for name in given:
        if name not in known:
            raise OptionError(f"A serving run has no option '{name}'.{suggestion(name, known)}")
    own = {name: given.pop(name) for name in SERVING_OPTIONS if name in given}
    if "requests" in own and (clash := next((name for name in _RANDOM if name in own), None)):
        raise OptionError(f"The lengths come from --requests, so leave {flag_of(clash)} out.")
    if prefill := {name.removeprefix(PREFILL_PREFIX): given.pop(name) for name in of_prefill if name in given}:
        own["prefill"] = {**own.get("prefill", {}), **prefill}
    settings = Settings.of(**given)
    overrides = flattened(settings.overrides)
    if of_engine := [key for key in overrides if key.lower().startswith(ENGINE_PREFIX)]:
        own["engine_overrides"] = {key[len(ENGINE_PREFIX) :]: overrides.pop(key) for key in of_engine}
        settings = settings.changed(overrides=overrides)
    return settings, checked(Serving, own)


def of_prefill_pool(settings: Settings, serving: Serving) -> tuple[Settings, Serving]:
    """It is one server, without stages or data parallelism and otherwise like the decode pool's, unless told."""
    own = dict(serving.prefill)
    layout = {"pp": 1, "dp": 1} | {name: own.pop(name) for name in _LAYOUT if name in own}
    try:
        alone = settings.changed(**{"ep": False} | layout)
        if "ep" not in layout and settings.options.ep and alone.options.tp * alone.options.dp > 1:
            alone = alone.changed(ep=True)
        unlike = {"prefill": {}, "replicas": 1, "head_tp": 1, "output_tp": 1, "mlp_tp": 1}
        if "num_speculative_tokens" in own:
            unlike |= dict.fromkeys(("acceptance_length", "speculative_method"))
        return alone, checked(Serving, asdict(serving) | unlike | own)
    except OptionError as error:
        raise OptionError(f"In the prefill pool: {error}") from None
