"""One launch of a server or a benchmark: its flags, turned into keywords."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from compiler.declared import flag_of
from compiler.errors import OptionError
from npusim.serving.launch import rules
from npusim.serving.launch.flags import Program, entries, flags_of
from npusim.serving.launch.rules import NotSimulated, count
from npusim.serving.launch.shell import UNSET

RULES = {"vllm": rules.VLLM, "bench": rules.BENCH, "sglang": rules.SGLANG}
_SCHEME_IN_NAME = re.compile(r"w8a8|w8a16|w4a16|w4a8|w4a4")
_REPETITION = {"random_prefix_len": 256, "random_input_len": 256, "random_output_len": 128, "num_prefixes": 10}
"""The defaults of vLLM's data set `prefix_repetition`."""
_OF_ONE_HOST = ("headless", "node_rank", "data_parallel_rank", "data_parallel_start_rank", "data_parallel_size_local")
_USUAL_PICTURES = "{(256, 256, 1): 0.5, (720, 1280, 1): 0.5}"
_PAGE_TOKENS = 128
_TRACES = ("burstgpt", "timed_trace")
_SGLANG_PREFILL_TOKENS = 16_384


@dataclass(frozen=True)
class Missing:
    """Stands for a value that a script does not give. It is an error unless the command line gives the keyword."""

    problem: str


@dataclass
class Launch:
    program: Program
    where: str = ""
    """The file and line, for one from a script."""
    values: dict[str, Any] = field(default_factory=dict)
    """By `Rule.keyword`."""
    ignored: list[str] = field(default_factory=list)
    is_part: bool = False
    """It starts only the ranks of one host."""
    is_follower: bool = False
    """Another launch starts its server's first rank."""

    def add(self, name: str, value: Any, where: str = "") -> None:
        """A flag, or with a `$` a variable of the environment. A later one wins, as it does in the real program."""
        prefix = f"{where or self.where}: " if self.where else ""
        known = flags_of(self.program).get(name.partition(".")[0])
        self.is_part |= name in _OF_ONE_HOST
        self.is_follower |= name in _OF_ONE_HOST and name != "data_parallel_size_local" and str(value) != "0"
        if name not in RULES[self.program] and (known.is_harmless if known else name[0] == "$"):
            if rules.ENGINES_VARIABLES.match(name) and str(value) != "0":
                self.ignored.append(name[1:])
            return
        try:
            for key, own in [(name, value)] if name == "random_mm_bucket_config" else entries(name, value):
                self._add_entry(key, own, prefix)
        except OptionError as error:
            raise OptionError(f"{prefix}{error}") from None

    def _add_entry(self, key: str, value: Any, prefix: str) -> None:
        flag, dot, inner = key.partition(".")
        spelt = key[1:] if key[0] == "$" else flag_of(flag) + dot + inner
        rule = RULES[self.program].get(key)
        if unset := UNSET.search(" ".join(map(str, value)) if isinstance(value, list) else str(value)):
            missing = Missing(f"{prefix}{spelt} takes {unset[1]}, which has no value there")
            if rule and rule.keyword not in ("_nothing", "_dataset_path"):
                self.values[rule.keyword] = missing
                return
            if not inner and any(own.startswith(f"{key}.") for own in RULES[self.program]):
                raise OptionError(f"{spelt} takes {unset[1]}, which has no value there. Set it in the script.")
        try:
            if not rule:
                raise NotSimulated
            if (converted := rule.convert(value)) is not None:
                self.values[rule.keyword] = converted
        except NotSimulated:
            if rule or not (rules.HARMLESS_KEYS.match(key) or (inner and value in (False, 0, None))):
                self.ignored.append(spelt)
        except OptionError as error:
            self.values[rule.keyword if rule else key] = Missing(f"{prefix}{spelt}: {error}")

    def settle(self) -> None:
        """Turns the values that only mean something together into keywords."""
        values = self.values
        if self.program == "sglang":
            self._settle_sglang()
        if self.program == "bench":
            self._settle_data_set()
        if values.pop("_mlapo", None) is False:  # where it is allowed, it is on by default
            values["mla_preprocess"] = False
        if pages := values.pop("_pages", None):
            size = values.get("params.page_size", _PAGE_TOKENS)
            missing = next((own for own in (pages, size) if isinstance(own, Missing)), None)
            values["kv_cache_tokens"] = missing or pages * (count(size) or _PAGE_TOKENS)
        drafter = values.pop("_draft_model", None)
        if drafter and values.setdefault("speculative_method", _method_by_name(str(drafter))) == "draft_model":
            values["draft_model"] = drafter
        named = _SCHEME_IN_NAME.search(os.path.basename(str(values.get("_model", "")).rstrip("/")).lower())
        if named and values.get("quantization") == "w8a8":
            values["quantization"] = named[0]

    def _settle_data_set(self) -> None:
        values = self.values
        name, path = values.pop("_dataset", "random"), values.pop("_dataset_path", None)
        if top_k := values.pop("_top_k", None):
            values.setdefault("params.top_k", top_k)
        if name == "prefix_repetition":
            values |= _REPETITION | values
        elif name in _TRACES and path:
            values["requests"] = path
        elif name == "random-mm":
            values |= {"images": 1, "image_size": rules.mean_size(_USUAL_PICTURES)} | values
        elif name not in ("random", "random-ids", "random-rerank"):
            problem = f"{self.where}: " * bool(self.where) + f"npusim does not know the lengths in the data set {name}"
            values["random_input_len"] = values["random_output_len"] = (
                name if isinstance(name, Missing) else Missing(problem)
            )

    def _settle_sglang(self) -> None:
        """Its --tp-size counts all the chips of a stage, and its limits are shared among the attention's ranks."""
        values = self.values
        values["engine"] = "sglang"
        chips, replicas = values.pop("_chips", None), values.pop("_dp", None)
        ranks = values.pop("_attention_dp", None)
        if values.pop("_has_dp_attention", False):
            ranks, replicas = ranks or replicas, None
        if replicas:
            values["replicas"] = replicas
        if ranks:
            values["dp"] = ranks
        chunk, most = values.pop("_chunk", None), values.pop("_prefill_tokens", None)
        if chunk == 0:
            values |= {"enable_chunked_prefill": False, "max_num_batched_tokens": most or _SGLANG_PREFILL_TOKENS}
        elif most and not chunk:
            self.ignored += ["--max-prefill-tokens"] * (isinstance(most, Missing) or most < 8192)
        for keyword, total in (
            ("tp", chips),
            ("max_num_seqs", values.pop("_running", None)),
            ("max_num_batched_tokens", chunk),
        ):
            if total:
                values[keyword] = _shared(total, ranks or 1)
        if steps := values.pop("_draft_steps", None):
            values.setdefault("num_speculative_tokens", steps)
        if values.get("speculative_method") == "eagle3" and "_draft_model" not in values:
            values["speculative_method"] = "mtp"  # without a drafter's weights, EAGLE means the model's own predictor
        if self.where and "cudagraph_capture_sizes" not in values and isinstance(every := _shared(chips or 1, 1), int):
            values.setdefault("max_cudagraph_capture_size", 64 if every < 4 else 256)


def _shared(total: Any, ranks: Any) -> int | Missing:
    if missing := next((value for value in (total, ranks) if isinstance(value, Missing)), None):
        return missing
    return max(1, (count(total) or 1) // (count(ranks) or 1))


def _method_by_name(drafter: str) -> str:
    return "eagle3" if "eagle" in drafter.lower() else "ngram" if drafter == "ngram" else "draft_model"


def as_sglang_draws(values: Mapping[str, Any]) -> dict[str, Any]:
    """Its benchmark draws lengths from the ratio times the length up to the length, and vLLM's around the length."""
    lengths = {name: values.get(name, 1024) for name in ("random_input_len", "random_output_len")}
    try:
        ratio = float(values.get("random_range_ratio", 0))
        means = {name: round(float(length) * (1 + ratio) / 2) for name, length in lengths.items()}
    except (TypeError, ValueError):
        return dict(values)  # they are refused, or replaced by the command line's
    return {**values, **means, "random_range_ratio": min(0.999, (1 - ratio) / (1 + ratio))}
