import pytest

from staticgraph.export.dynamic import probing


@pytest.fixture(autouse=True)
def small_probes(monkeypatch):
    monkeypatch.setattr(probing, "MEMORY_BUDGET", 16 << 20)
