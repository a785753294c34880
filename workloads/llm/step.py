"""What one step of a decoder works on: for each sequence, its new tokens and all its tokens so far."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from compiler.errors import LimitError, OptionError
from compiler.ir import Symbolic, ceil_div
from compiler.ir.info import GraphInfo, Phase

MAX_TOKENS = 2**22
MAX_DRAFT_TOKENS = 15


@dataclass(frozen=True, slots=True)
class Step:
    query_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    """The new tokens included."""
    draft_tokens: int = 0
    """A decoding sequence brings so many guessed tokens, which the step scores too."""
    repeats: int = 1
    """A batch of equal sequences lists one of them."""

    def __post_init__(self) -> None:
        if len(self.query_lens) != len(self.kv_lens) or not self.query_lens:
            counts = f"{len(self.query_lens)} and {len(self.kv_lens)}"
            raise OptionError(f"query_lens and kv_lens need an entry for each sequence, but they have {counts}.")
        for index, (new, total) in enumerate(self.sequences):
            if not 1 <= new <= total:
                raise OptionError(
                    f"Sequence {index} has {new} in query_lens and {total} in kv_lens. It needs 1 or more new tokens, "
                    "and kv_lens counts them too."
                )
        if max(self.tokens, *self.kv_lens) > MAX_TOKENS:
            raise LimitError(f"A step is limited to {MAX_TOKENS:,} tokens; lower batch, seq_len or kv_len.")
        if self.draft_tokens > MAX_DRAFT_TOKENS:
            raise LimitError(f"draft_tokens={self.draft_tokens} is past the limit of {MAX_DRAFT_TOKENS}.")

    @staticmethod
    def from_parameters(values: Mapping[str, Any], given: Collection[str]) -> Step:
        """From a workload's parameters, of which the user set those in `given`."""
        news, totals, drafts = values["query_lens"], values["kv_lens"], values["draft_tokens"]
        if news or totals:
            clashes = ("batch", "seq_len", "kv_len", *["phase"] * bool(news and totals))
            if clash := next((key for key in clashes if key in given), None):
                raise OptionError(f"query_lens and kv_lens give each sequence's lengths; leave out {clash}.")
            if not totals and values["phase"] == "decode":
                raise OptionError("To decode, give kv_lens beside query_lens.")
            prompts = "phase" in given and values["phase"] == "prefill"
            return Step(news or (totals if prompts else (1 + drafts,) * len(totals)), totals or news, drafts)
        new = values["seq_len"] if values["phase"] == "prefill" else 1 + drafts
        total = values["kv_len"] or values["seq_len"]
        if total < new or (isinstance(new, Symbolic) and total != new):
            raise OptionError(
                f"kv_len={total} counts the new tokens too, so it needs a fixed seq_len no larger than it."
            )
        return Step((new,), (total,), drafts, values["batch"])

    def share(self, ranks: int) -> Step:
        """The most that one of so many ranks gets, if they split its new tokens: the last of each prompt."""
        if self.repeats >= ranks or (self.repeats > 1 and max(self.query_lens) <= 1 + MAX_DRAFT_TOKENS):
            return replace(self, repeats=ceil_div(self.repeats, ranks))
        return replace(self, query_lens=tuple(ceil_div(new, ranks) for new in self.query_lens))

    @property
    def sequences(self) -> list[tuple[int, int]]:
        return list(zip(self.query_lens, self.kv_lens))

    @property
    def batch(self) -> int:
        return self.repeats * len(self.query_lens)

    @property
    def tokens(self) -> int:
        return self.repeats * sum(self.query_lens)

    @property
    def grid(self) -> tuple[int, int]:
        """Equal sequences have a row each. Unequal ones lie back to back in one row."""
        return self.repeats, sum(self.query_lens)

    @property
    def ragged(self) -> bool:
        return len(self.query_lens) > 1

    @property
    def reads_history(self) -> bool:
        return any(new != total for new, total in self.sequences)

    @property
    def phase(self) -> Phase:
        decoding = {self.decodes(new, total) for new, total in self.sequences}
        return "mixed" if len(decoding) > 1 else "decode" if True in decoding else "prefill"

    def describe(self, info: GraphInfo) -> None:
        """Record its sizes in its graph's `info`."""
        info.phase = self.phase
        info.batch = self.batch
        info.tokens = self.tokens
        info.context_tokens = max(self.kv_lens)

    def decodes(self, new: int, total: int) -> bool:
        return new != total and new <= 1 + self.draft_tokens

    def compact(self) -> Step:
        """The same step, in its one form: equal sequences are listed once, and unequal ones in full."""
        if len(set(self.sequences)) == 1:
            return Step(self.query_lens[:1], self.kv_lens[:1], self.draft_tokens, self.batch)
        return Step(tuple(self.query_lens) * self.repeats, tuple(self.kv_lens) * self.repeats, self.draft_tokens)
