"""The graphs that a server captures as it starts, and how each step is then launched."""

from bisect import bisect_left

from compiler.ir import round_up
from npusim.serving.engine import Engine, Mode
from npusim.serving.options import MAX_STEP_TOKENS


class Captured:
    def __init__(self, engine: Engine, drafts: int, sizes_are_given: bool = False) -> None:
        """Of the engine's own sizes it captures none past a full batch of decodes. The user's, it captures all."""
        graphs, width, sequences = engine.graphs, 1 + drafts, engine.scheduler.max_num_seqs
        self._graphs = graphs
        if graphs.counts == "sequences":
            self.sizes = sorted({min(size, sequences) * width for size in graphs.sizes})
        else:
            most = engine.scheduler.max_num_batched_tokens
            most = most if sizes_are_given else min(most, sequences * width)
            listed = [size for size in graphs.sizes if size <= most]
            whole = {round_up(size, width) for size in listed} if graphs.decode == "graph" else set(listed)
            self.sizes = sorted(size for size in whole if size <= listed[-1]) or [width] * bool(listed)
        is_eager = graphs.decode == graphs.prefill == "eager"
        self.most_tokens = self.sizes[-1] if self.sizes and not is_eager else sequences * width
        """Those of the largest graph, or without graphs, of a full batch of decodes."""
        if not graphs.sizes:
            self.most_tokens = MAX_STEP_TOKENS

    def launch(self, tokens: int, prefills: bool) -> tuple[Mode, int]:
        """How a step is launched, and its tokens after padding."""
        mode = self._graphs.prefill if prefills else self._graphs.decode
        if mode == "eager" or not self._graphs.sizes:
            return mode, tokens
        place = bisect_left(self.sizes, tokens)
        return (mode, self.sizes[place]) if place < len(self.sizes) else ("eager", tokens)
