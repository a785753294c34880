"""Building small ONNX models, and comparing npusim's values with onnxruntime's."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import npusim


def random(*shape, dtype=np.float32, seed=0):
    generator = np.random.default_rng([seed, *shape])
    if np.issubdtype(dtype, np.integer):
        return generator.integers(np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2, shape, dtype)
    return generator.standard_normal(shape).astype(dtype)


def parse(text, opset=18, **weights):
    """A model from ONNX's text form, with `weights` as initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def single(op, operands, *, opset=18, outputs=1, fed=1, **attributes):
    """A one-node model and its inputs. The first `fed` operands are inputs; the rest are initializers or None."""
    domain, _, name = op.rpartition(".")
    names = ["" if x is None else f"x{position}" for position, x in enumerate(operands)]
    arrays = [(key, np.asarray(x)) for key, x in zip(names, operands) if key]
    results = [f"y{position}" for position in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        name,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in arrays[:fed]],
        [helper.make_empty_tensor_value_info(result) for result in results if result],
        [numpy_helper.from_array(x, key) for key, x in arrays[fed:]],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), dict(arrays[:fed])


def reference(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))


def assert_close(outputs, expected, tolerance=1e-5):
    """The tolerance is a share of each output's largest magnitude."""
    assert outputs.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (wanted.dtype, wanted.shape)
        limit = tolerance * np.abs(wanted.astype(float)).max(initial=0)
        np.testing.assert_allclose(outputs[name].astype(float), wanted.astype(float), rtol=0, atol=limit)


def check(model, inputs, tolerance=1e-5, **options):
    """Compile, simulate and compare. Returns the plan."""
    shapes = {name: x.shape for name, x in inputs.items()}
    plan = npusim.compile(model, **{"input_shapes": shapes, "precision": "origin", **options})
    assert_close(npusim.simulate(plan, inputs=inputs).outputs, reference(model, inputs), tolerance)
    return plan


def ops_of(graph):
    return [node.op for node in graph.nodes]
