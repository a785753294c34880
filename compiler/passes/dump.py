"""--dump-passes: the graph as it came and after each pass, as text and as ONNX for viewers."""

from pathlib import Path

from compiler.files import write_file
from compiler.ir import Graph
from compiler.ir.printer import graph_text
from compiler.ops import OPS

_KIND = "a dump of a graph"


class Dump:
    def __init__(self, folder: str, graph: Graph) -> None:
        self.folder, self.count = Path(folder), 0
        self._render(graph)
        self._write("input", "as imported")

    def after(self, name: str, graph: Graph, changed: bool, enabled: bool) -> None:
        if changed:
            self._render(graph)
        self._write(
            name, f"after {name}" + ("" if changed else ", which changed nothing" if enabled else ", which is off")
        )

    def _render(self, graph: Graph) -> None:
        from compiler.frontends.netron import viewable_model

        graph = graph.copy()  # sorting the original would change what later passes see
        graph.sort()
        self.text, self.model = graph_text(graph, lambda op: OPS[op].defaults), viewable_model(graph)

    def _write(self, name: str, heading: str) -> None:
        stem = f"{self.count:02}_{''.join(letter if letter.isalnum() else '_' for letter in name)}"
        write_file(self.folder / f"{stem}.txt", f"# {heading}\n{self.text}", _KIND)
        write_file(self.folder / f"{stem}.onnx", self.model, _KIND)
        self.count += 1
