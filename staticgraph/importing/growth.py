"""Measures a model before inlining its functions, since each call may double it."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import onnx

from staticgraph.importing.graph import MAX_FILE_BYTES

MAX_NODES = 200_000
MAX_CALL_DEPTH = 32
_NODES, _BYTES = range(2)

Cost = Counter[int | str]
"""Nodes, bytes, and by name the copies that are made of each attribute of the caller."""


def require_bounded(model: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    @functools.cache
    def of_function(key: Any, depth: int) -> Cost:
        if depth > MAX_CALL_DEPTH:
            raise ValueError(f"its functions call themselves, or nest over {MAX_CALL_DEPTH} deep")
        cost = of_graph(functions[key], depth)
        for default in functions[key].attribute_proto:
            cost.update(_repeated(of_attribute(default, depth), cost[default.name]))
        return cost

    def of_attribute(attribute: onnx.AttributeProto, depth: int) -> Cost:
        if attribute.ref_attr_name:
            return Counter({attribute.ref_attr_name: 1})
        if attribute.HasField("g"):
            return of_graph(attribute.g, depth)
        return Counter({_BYTES: attribute.ByteSize()})

    def of_graph(graph: Any, depth: int) -> Cost:
        cost: Cost = Counter({_NODES: len(graph.node)})
        cost[_BYTES] = sum(tensor.ByteSize() for tensor in getattr(graph, "initializer", ()))
        for node in graph.node:
            cost[_BYTES] += sum(map(len, (node.name, node.doc_string, *node.input, *node.output)))
            key = (node.domain, node.op_type, node.overload)
            called = of_function(key, depth + 1) if key in functions else Counter()
            cost.update({_NODES: called[_NODES], _BYTES: called[_BYTES]})
            for attribute in node.attribute:
                copies = max(called[attribute.name], 1)
                cost.update(_repeated(of_attribute(attribute, depth), copies))
        return cost

    cost = of_graph(model.graph, 0)
    if cost[_NODES] > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES:,} nodes, with its functions inlined")
    if cost[_BYTES] >= MAX_FILE_BYTES:
        raise ValueError("it has 2 GiB or more, with its functions inlined")


def _repeated(cost: Cost, times: int) -> Cost:
    return Counter({part: count * times for part, count in cost.items()})
