import os
import tempfile


def pytest_configure(config):
    """Keep the tests' kernels out of the user's cache. Worker processes inherit the folder."""
    if "STATICGRAPH_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="staticgraph-tests-")
        os.environ["STATICGRAPH_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)
