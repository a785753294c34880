"""A graph's outputs and its size limit."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npusim
from compiler.ir import DType, Graph
from npusim import ge

EDITS = st.tuples(st.sampled_from(["set", "delete", "replace", "assign"]), st.integers(0, 3), st.integers(0, 3))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(EDITS, max_size=30))
def test_outputs_behave_as_a_plain_dict(edits):
    graph, expected = Graph(), {}
    tensors = [graph.add_input(f"x{number}", DType.FP16, (1,)) for number in range(4)]
    for edit, first, second in edits:
        if edit == "set":
            graph.outputs[f"y{first}"] = expected[f"y{first}"] = tensors[second]
        elif edit == "delete":
            assert graph.outputs.pop(f"y{first}", None) is expected.pop(f"y{first}", None)
        elif edit == "replace":
            graph.replace_uses(tensors[first], tensors[second])
            expected = {name: tensors[second] if y is tensors[first] else y for name, y in expected.items()}
        else:
            expected = dict(list(expected.items())[first:])
            graph.outputs = expected
        assert list(graph.outputs.items()) == list(expected.items())
        assert [graph.is_output(x) for x in tensors] == [x in expected.values() for x in tensors]


def test_the_builder_stops_at_the_node_limit(monkeypatch):
    monkeypatch.setattr("compiler.ir.graph.MAX_NODES", 3)
    with ge.Graph() as graph:
        x = ge.Relu(ge.Relu(ge.Relu(graph.input("x", (16,)))))
        with pytest.raises(npusim.LimitError, match=r"limit of 3 nodes\. Time one of its repeated blocks"):
            ge.Relu(x)
