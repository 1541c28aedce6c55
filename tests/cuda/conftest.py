import os

import numpy as np
import pytest

from staticgraph.devices.device import find_gpus, require_gpu
from staticgraph_kernels.cuda import emulator
from tests.cuda import assembler
from tests.cuda.backends import Backend

# `make test-gpu` sets this, so that a missing GPU fails instead of skipping.
_ABSENT = not (find_gpus()[0] or os.environ.get("STATICGRAPH_TEST_GPU"))
_GPU = pytest.param(
    "gpu", marks=[pytest.mark.gpu, pytest.mark.skipif(_ABSENT, reason="needs a GPU")]
)


@pytest.fixture(params=["host", _GPU])
def backend(request, monkeypatch):
    return request.getfixturevalue("host") if request.param == "host" else _on_gpu(monkeypatch)


@pytest.fixture(params=[_GPU])
def gpu(monkeypatch):
    return _on_gpu(monkeypatch)


@pytest.fixture
def far_gpu(gpu):
    """The number of the last GPU, which is not the current one if there are several."""
    return find_gpus()[0] - 1


def _on_gpu(monkeypatch):
    monkeypatch.setenv("STATICGRAPH_BACKEND", "cpu")
    return Backend(require_gpu())


@pytest.fixture
def host(request, monkeypatch):
    """Emulates a test's launches, and afterwards has NVIDIA's assembler check their PTX."""
    launches, compile_ = {}, emulator._compile

    def note(parts, *rest):
        launches[parts] = None
        return compile_(parts, *rest)

    monkeypatch.setenv("STATICGRAPH_BACKEND", "cuda-host")
    monkeypatch.setattr(emulator, "_compile", note)
    yield Backend(np)
    if assembler.is_installed() and assembler.is_sampled(request.node.nodeid):
        for parts in launches:
            assembler.assemble_launch(parts)
