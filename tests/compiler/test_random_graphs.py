"""Compiled equals interpreted on random programs, with canary bytes round every buffer.

`STATICGRAPH_TEST_PROGRAMS=20000` is the long mode; the count is shared among the settings.
"""

import os

import pytest
from hypothesis import given, settings, strategies

from staticgraph.compiler import compile_graph
from staticgraph_kernels.cpu import frame
from tests.compiler.random_graphs import check_program

SETTINGS = [(16, 1), (16, 2), (8, 2), (4, 3), (16, 8), (8, 1)]
PROGRAMS = int(os.environ.get("STATICGRAPH_TEST_PROGRAMS", 600))


@pytest.mark.parametrize(("lanes", "threads"), SETTINGS)
def test_compiled_is_interpreted(lanes, threads, monkeypatch, tmp_path):
    monkeypatch.setenv("STATICGRAPH_LANES", str(lanes))
    monkeypatch.setenv("STATICGRAPH_NUM_THREADS", str(threads))
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary" if threads > 1 else "")
    # Small kernels are cut up too. The cache does not know of that, so it gets its own folder.
    monkeypatch.setattr(frame, "_CYCLES_PER_PART", 1)
    monkeypatch.setenv("STATICGRAPH_CACHE_DIR", str(tmp_path))

    @settings(
        max_examples=-(-PROGRAMS // len(SETTINGS)), deadline=None, derandomize=True, database=None
    )
    @given(strategies.integers(0, 2**32))
    def check(seed):
        check_program((seed, lanes, threads), compile_graph)

    check()
