"""Tells weights from constants, which ONNX does not, and gives them readable paths."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from staticgraph.importing.graph import MAX_FILE_BYTES, OF_SHAPE_ALONE, Graph, Node
from staticgraph.importing.operators import OPERATORS
from staticgraph.ir import Array

_LAYER = {1: "weight", 2: "bias"}
_RECURRENT = {1: "W", 2: "R", 3: "B", 7: "P"}
_ROLES: dict[str, dict[int, str]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "PRelu", "InstanceNormalization"), _LAYER),
    **dict.fromkeys(("GroupNormalization", "LayerNormalization"), _LAYER),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _RECURRENT),
    "BatchNormalization": _LAYER | {3: "running_mean", 4: "running_var"},
    "MatMul": {0: "weight", 1: "kernel"},  # A kernel is (inputs, outputs), as in Keras and Flax.
}
_MATRICES = {
    **dict.fromkeys(("MatMul", "Gemm", "Einsum"), (0, 1)),
    **dict.fromkeys(("Conv", "ConvTranspose"), (1,)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), tuple(_RECURRENT)),
    "Gather": (0,),
}
"""The places at which a layer takes a weight that has several axes."""
_REARRANGING = ("Cast", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_STATISTICS = ("running_mean", "running_var")
_WEIGHT_NAME = re.compile(r"(weight|bias|gamma|beta|[._/][Wb])$")
_NO_NAME = re.compile(r"onnx::.*|(val|const|constant|initializer|_v)?_?\d+|.*_output_\d+", re.I)
_MERGED = re.compile(r"Identity_\d+")
_LARGEST_WEIGHT = 1e30  # Masks hold the lowest float, or an infinity.
_DEEPEST = 16  # Guards follow no deeper path.

Use = tuple[Node, int]


class Weight(NamedTuple):
    name: str
    path: tuple[str, ...]
    is_trained: bool


def _uses(graph: Graph) -> dict[str, list[Use]]:
    """A use of an `Identity` counts as one of its operand."""
    uses, sources = defaultdict(list), dict[str, str]()
    copies = [node for node in graph.all_nodes() if node.kind == "Identity"]
    for node in copies:
        sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
    for node in graph.all_nodes():
        for place, name in enumerate(node.inputs) if node.kind != "Identity" else ():
            uses[sources.get(name, name)].append((node, place))
    for node in copies:  # It may only be returned.
        uses[node.inputs[0]] = uses[node.inputs[0]] or [(node, 0)]
    return uses


def untie_merged(graph: Graph, tensors: dict[str, Array], initializers: set[str]) -> Graph:
    """Part the weights that PyTorch's older exporter merged, for having equal values.

    It writes all but one as an `Identity`, in a node that has no module's scope in its name.
    A tied weight has one name, so a copy with a name of its own is another weight. Matrices that
    are only numbered, and equal without being of one value, are tied ones.
    """

    @functools.cache
    def is_untied(name: str) -> bool:
        array = tensors[name]
        return array.ndim == 1 or (array.size > 0 and bool((array == array.flat[0]).all()))

    sources = {
        node.outputs[0]: node.inputs[0]
        for node in graph.nodes
        if node.kind == "Identity" and _MERGED.fullmatch(node.name)
        if node.inputs[0] in initializers
        if is_untied(node.inputs[0]) or _WEIGHT_NAME.search(node.outputs[0])
    }
    if sum(tensors[name].nbytes for name in sources.values()) >= MAX_FILE_BYTES:
        raise ValueError("the copies of its merged weights would take 2 GiB or more")
    tensors.update({name: tensors[source].copy() for name, source in sources.items()})
    initializers.update(sources)
    return graph._replace(nodes=tuple([x for x in graph.nodes if x.outputs[0] not in sources]))


def find_weights(
    graph: Graph,
    tensors: dict[str, Array],
    initializers: Collection[str],
    is_reserved: Callable[[str], bool],
    parameters: Collection[str] | None = None,
) -> list[Weight]:
    """Return the parameters and batch statistics. `parameters` names the former, if it is known."""
    uses, paths, found = _uses(graph), _Paths(is_reserved), []
    settings = _settings(graph, tensors)
    for name, array in tensors.items():
        if array.dtype.kind != "f" or not uses[name]:
            continue
        role = next(filter(None, [_ROLES.get(n.kind, {}).get(at) for n, at in uses[name]]), "")
        if parameters is not None:
            is_trained = name in parameters
        else:
            is_trained = name not in settings and _may_be_trained(array, role)
            is_trained = is_trained and _looks_trained(
                name, array, role, uses, name in initializers
            )
        if is_trained or role in _STATISTICS:
            text = _told_by_use(name, role, uses, tensors) if _NO_NAME.fullmatch(name) else name
            found.append((text != name, text, name, is_trained))
    # A name that the file gives goes before one that is made up.
    return [Weight(name, paths.claim(text), trains) for _, text, name, trains in sorted(found)]


def _settings(graph: Graph, tensors: Collection[str]) -> set[str]:
    """Return the operands that are settings, and the tensors that they follow from without data."""
    fixed, found = graph.free_of_data(tensors), set()
    for node in reversed(list(graph.all_nodes())):
        found.update([x for at, x in enumerate(node.inputs) if at in OPERATORS[node.kind].settings])
        if node.kind.startswith(("Quantize", "Dequantize", "QLinear")):
            found.update(node.inputs[1:])
        is_computed = any(name and name in found and name in fixed for name in node.outputs)
        if is_computed and node.kind not in (*OF_SHAPE_ALONE, "CastLike"):
            found.update(node.inputs)
    return found


def _may_be_trained(array: Array, role: str) -> bool:
    if role in _STATISTICS or not array.size:
        return False
    return -_LARGEST_WEIGHT < float(array.min()) <= float(array.max()) < _LARGEST_WEIGHT


def _looks_trained(
    name: str, array: Array, role: str, uses: dict[str, list[Use]], is_stored: bool
) -> bool:
    is_named, is_uniform = bool(_WEIGHT_NAME.search(name)), array.min() == array.max()
    is_matrix = is_uniform and array.ndim > 1 and _feeds_a_layer(name, uses)
    if not is_stored:  # Some exporters write weights as `Constant` nodes. Ones there take a sum.
        return (bool(role) and (is_named or not is_uniform)) or (is_matrix and not array.any())
    if is_uniform and not is_matrix and _is_filler(name, array, uses[name]):
        return False
    return bool(role) or is_named or array.size > 1


def _feeds_a_layer(name: str, uses: dict[str, list[Use]]) -> bool:
    reached = [name]
    for value in reached:
        for node, at in uses[value]:
            if at in _MATRICES.get(node.kind, ()):
                return True
            if node.kind in _REARRANGING and at == 0:
                reached.append(node.outputs[0])
    return False


def _is_filler(name: str, array: Array, uses: list[Use]) -> bool:
    """Exporters make up arrays of one value: first states, masks, and a plain norm's gains."""
    kinds = {node.kind for node, _ in uses}
    is_bias = array.ndim == 1 and not kinds <= {"InstanceNormalization", "LayerNormalization"}
    return bool(_NO_NAME.fullmatch(name)) and not is_bias


def _told_by_use(name: str, role: str, uses: dict[str, list[Use]], tensors: Collection[str]) -> str:
    """Name a tensor that the exporter only numbered: after its bias, or else after its node."""
    node = uses[name][0][0]
    for user, _ in uses[node.outputs[0]] if node.kind == "MatMul" else ():
        for other in user.inputs:
            if user.kind == "Add" and other in tensors and other.endswith("bias"):
                return other.removesuffix("bias") + role
    scope = node.name.rpartition("/")[0] or node.name
    return f"{scope}/{role or 'weight'}" if scope else name


class _Paths:
    """Hands out paths of attribute names. None is taken twice, or leads through a weight."""

    def __init__(self, is_reserved: Callable[[str], bool]) -> None:
        self._is_reserved = is_reserved
        self._groups: set[tuple[str, ...]] = set()
        self._weights: set[tuple[str, ...]] = set()
        self._suffixes: dict[tuple[str, ...], int] = defaultdict(lambda: 1)

    def claim(self, text: str) -> tuple[str, ...]:
        parts = [
            re.sub(r"\W+", "_", part, flags=re.A).strip("_") for part in re.split("[./]", text)
        ]
        parts = [part for part in parts if part] or ["weight"]
        parts[_DEEPEST:] = ["_".join(parts[_DEEPEST:])] if parts[_DEEPEST:] else []
        path: tuple[str, ...] = ()
        for depth, part in enumerate(parts, 1):
            part = f"{part[:200]}_" if self._is_reserved(part) else part[:200]
            wanted = path = (*path, part)
            while path in self._weights or (depth == len(parts) and path in self._groups):
                self._suffixes[wanted] += 1
                path = (*wanted[:-1], f"{part}_{self._suffixes[wanted]}")
            (self._weights if depth == len(parts) else self._groups).add(path)
        return path
