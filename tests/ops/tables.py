"""Many cases as one model, so that they share kernels and compilations.

A case is written as nested calls: `Softmax(Reshape(x, [0, -1]), axis=1)`. A name is an input or a
weight, a number or list is an int64 or float32 constant, None is an omitted input, and keywords are
attributes. `outputs=2` asks for several outputs, and `ms.Gelu(x)` is ONNX Runtime's own op.
"""

import ast
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxfuse._ops.registry import OPS
from tests.support import assert_matches_reference, parse, random_feeds, reference_outputs


@dataclass
class Table:
    inputs: str  # in ONNX's text syntax
    cases: list[str]
    opset: int = 21
    sizes: dict = field(default_factory=dict)
    feeds: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    fallback_nodes: int = 0
    launches: int | None = None
    passes_the_checker: bool = True  # ONNX Runtime adds some ops to the standard domain

    def model(self):
        """Each output is named by its case, so that a failure quotes it."""
        model = parse(
            f"g ({self.inputs}) => (float y) {{ y = Constant<value_float=0.0>() }}",
            self.opset,
            **self.weights,
        )
        graph, made = model.graph, {}
        del graph.node[:], graph.output[:]
        for case in self.cases:
            names = _build(graph, ast.parse(case, mode="eval").body, made)
            graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        model.opset_import.extend(
            helper.make_opsetid(x, 1) for x in {node.domain for node in graph.node} if x
        )
        first = {name: int(np.ravel(size)[0]) for name, size in self.sizes.items()}
        examples = reference_outputs(model, random_feeds(model, self.feeds, **first))
        for output, example in zip(graph.output, examples, strict=True):
            dtype = helper.np_dtype_to_tensor_dtype(example.dtype)
            output.type.CopyFrom(helper.make_tensor_type_proto(dtype, [None] * example.ndim))
        return model

    def check(self, device):
        with nullcontext() if self.passes_the_checker else mock.patch("onnx.checker.check_model"):
            return self._compare(device)

    def _compare(self, device):
        return assert_matches_reference(
            self.model(),
            device,
            launches=self.launches,
            fallback_nodes=self.fallback_nodes,
            feeds=self.feeds,
            **self.sizes,
        )


def below(limit):
    """A feed of indices that count from the start."""
    return lambda shape: np.random.default_rng(0).integers(0, limit, shape)


def within(size):
    """A feed of indices that count from either end."""
    return lambda shape: np.random.default_rng(0).integers(-size, size, shape)


def _op_name(call):
    return ast.unparse(call.func).replace("ms.", "com.microsoft::")


def _build(graph, expression, made):
    text = ast.unparse(expression)
    if isinstance(expression, ast.Name) or text == "None":
        return ["" if text == "None" else text]
    if text in made:
        return made[text]
    made[text] = [text]
    if isinstance(expression, ast.Call):
        inputs = [_build(graph, argument, made)[0] for argument in expression.args]
        attributes = {keyword.arg: ast.literal_eval(keyword.value) for keyword in expression.keywords}
        made[text] += [f"{text}[{number}]" for number in range(1, attributes.pop("outputs", 1))]
        domain, _, op_type = _op_name(expression).rpartition("::")
        graph.node.append(helper.make_node(op_type, inputs, made[text], text, domain=domain, **attributes))
    else:
        array = np.array(ast.literal_eval(expression))
        is_real = array.size and array.dtype.kind == "f"
        graph.initializer.append(numpy_helper.from_array(array.astype("f4" if is_real else "i8"), text))
    return made[text]


def ops_without_a_case(family, tables):
    """The ops of `onnxfuse/_ops/{family}.py` that no table runs as a kernel."""
    cases = [case for table in tables.values() if not table.fallback_nodes for case in table.cases]
    calls = [node for case in cases for node in ast.walk(ast.parse(case)) if isinstance(node, ast.Call)]
    return {name for name in OPS if family_of(name) == family} - set(map(_op_name, calls))


def family_of(name):
    return OPS[name].describe.__module__.rpartition(".")[2]
