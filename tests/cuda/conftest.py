import os

import numpy as np
import pytest

from staticgraph.core.device import find_gpus, require_gpu
from tests.cuda.backends import Backend

# `make test-gpu` sets this, so that a missing GPU fails instead of skipping.
_ABSENT = not (find_gpus()[0] or os.environ.get("STATICGRAPH_TEST_GPU"))
_GPU = pytest.param(
    "gpu", marks=[pytest.mark.gpu, pytest.mark.skipif(_ABSENT, reason="needs a GPU")]
)


def _backend(name, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_BACKEND", "cuda-host" if name == "host" else "cpu")
    return Backend(np if name == "host" else require_gpu())


@pytest.fixture(params=["host", _GPU])
def backend(request, monkeypatch):
    return _backend(request.param, monkeypatch)


@pytest.fixture(params=[_GPU])
def gpu(request, monkeypatch):
    return _backend(request.param, monkeypatch)


@pytest.fixture
def host(monkeypatch):
    return _backend("host", monkeypatch)
