import os
import sys
import tempfile

import pytest


def pytest_configure(config):
    """Keep the tests' kernels out of the user's cache. Worker processes inherit the folder."""
    if "STATICGRAPH_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="staticgraph-tests-")
        os.environ["STATICGRAPH_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs forks, signals or file modes")


@pytest.fixture(autouse=True)
def _simulated_gpu_is_used_rightly():
    """Some misuse shows in no result and no status."""
    yield
    if faults := getattr(sys.modules.get("cupy._machine"), "faults", None):
        pytest.fail("\n".join([faults.pop(0) for _ in range(len(faults))]), pytrace=False)
