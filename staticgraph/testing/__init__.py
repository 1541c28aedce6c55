"""Helpers for the tests of models and functions that users write."""

from staticgraph.testing import attr, condition
from staticgraph.testing.assertions import assert_allclose, assert_warns
from staticgraph.testing.fixtures import (
    get_trainer_with_mock_updater,
    save_and_load,
    save_and_load_hdf5,
    save_and_load_npz,
)
from staticgraph.testing.parameterized import parameterize, product, product_dict
from staticgraph.testing.running import fix_random, run_module, with_requires

__all__ = [
    "assert_allclose", "assert_warns", "attr", "condition", "fix_random",
    "get_trainer_with_mock_updater", "parameterize", "product", "product_dict", "run_module",
    "save_and_load", "save_and_load_hdf5", "save_and_load_npz", "with_requires",
]  # fmt: skip
