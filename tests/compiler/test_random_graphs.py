"""Compiled equals interpreted on random programs, with canary bytes round every buffer.

`STATICGRAPH_TEST_PROGRAMS=20000` and `STATICGRAPH_TEST_FAMILIES=5000` are the long modes.
Each count is shared among the settings.
"""

import os
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings, strategies

from staticgraph.compiler import compile_frozen, compile_graph
from staticgraph_kernels.cpu import frame
from tests.compiler.random_graphs import RandomProgram, check_family, check_program, check_run

SETTINGS = [(16, 1), (16, 2), (8, 2), (4, 3), (16, 8), (8, 1)]
PROGRAMS = int(os.environ.get("STATICGRAPH_TEST_PROGRAMS", 600))
FAMILIES = int(os.environ.get("STATICGRAPH_TEST_FAMILIES", 90))


@pytest.fixture(params=SETTINGS, ids=str)
def setting(request, monkeypatch, tmp_path):
    lanes, threads = request.param
    monkeypatch.setenv("STATICGRAPH_LANES", str(lanes))
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", str(threads))
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary" if threads > 1 else "")
    # Small kernels are cut up too. The cache does not know of that, so it gets its own folder.
    monkeypatch.setattr(frame, "_CYCLES_PER_PART", 1)
    monkeypatch.setenv("STATICGRAPH_CACHE_DIR", str(tmp_path))
    return request.param


def test_compiled_is_interpreted(setting):
    @settings(
        max_examples=-(-PROGRAMS // len(SETTINGS)), deadline=None, derandomize=True, database=None
    )
    @given(strategies.integers(0, 2**32))
    def check(seed):
        check_program((seed, *setting), compile_graph)

    check()


def test_so_it_is_when_sizes_change(setting, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    seeds = range(-(-FAMILIES // len(SETTINGS)))
    counts = sum((check_family((seed, *setting)) for seed in seeds), Counter())
    assert counts["bound"] > 2 * (counts["compiled"] + counts["refused"])


def test_so_it_is_when_some_inputs_are_frozen(setting):
    for seed in range(-(-PROGRAMS // 10 // len(SETTINGS))):
        program = RandomProgram((seed, *setting))
        graph, written = program.graph, dict(program.graph.writes)
        pairs = zip(graph.inputs, program.arrays, strict=True)
        weights = {
            x: array for x, array in pairs if x not in written and program.rng.random() < 0.6
        }
        places = [place for place, x in enumerate(graph.inputs) if x not in weights]
        graph = replace(graph, inputs=(*(graph.inputs[place] for place in places), *weights))
        bind, owned = compile_frozen(graph, (), weights, "float32")

        def run(arrays, executable=bind(()), places=places, owned=owned):  # noqa: B008
            return executable([*(arrays[place] for place in places), *owned])

        check_run(program, run, (seed, *setting))
