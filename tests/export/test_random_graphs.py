"""The compiler's random programs over all primitives, run from each format."""

from types import SimpleNamespace

import numpy as np

import staticgraph as sg
from staticgraph.export.saved.schedule import read_schedule
from staticgraph.ir import interpret
from tests.compiler.random_graphs import RandomProgram, check_program
from tests.export.running import run, session_of

SEEDS = range(200)


def test_a_saved_graph_gives_the_same_results_and_writes(tmp_path):
    def through_a_file(graph):
        def call(arrays):
            sg.serializers.save_schedule(tmp_path / "saved", SimpleNamespace(graph=graph), arrays)
            with np.errstate(all="ignore"):
                return interpret(read_schedule(tmp_path / "saved").graph, arrays)

        return call

    for seed in SEEDS:
        check_program(seed, through_a_file, puts=False)


def is_defined_by_onnx(program):
    """Leave out what docs/export.md leaves to the runtime."""
    for node in program.graph.nodes:
        name, is_integer = node.op.name, node.dtype.kind != "f"
        may_be_undefined = is_integer and name in ("power", "remainder", "floor_divide")
        if may_be_undefined or node.dtype == "u8" or (name, node.dtype) == ("erf", "f8"):
            return False
    return not program.special


def test_onnx_runtime_gives_the_same_results():
    def through_onnx(graph):
        def call(arrays):
            model = sg.onnx.export(SimpleNamespace(graph=graph), arrays, train=True)
            outputs = run(session_of(model), *[x.copy() for x in arrays])
            with np.errstate(all="ignore"):
                interpret(graph, arrays)  # For the writes, which ONNX leaves out.
            return outputs

        return call

    seeds = [seed for seed in [*SEEDS, 287, 361, 848] if is_defined_by_onnx(RandomProgram(seed))]
    assert len(seeds) > len(SEEDS) // 2
    for seed in seeds:
        check_program(seed, through_onnx, puts=False)
