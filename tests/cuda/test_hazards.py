"""The hazard cases, with their data and parameters on a GPU."""

import pytest

import staticgraph as sg
from tests.capture import cases_adversarial, kit
from tests.capture.test_hazards import CASES as ALL_CASES
from tests.capture.test_hazards import check_case

# They are about what only NumPy's arrays have: buffers, subclasses, memory order, `__index__`.
NUMPY_ONLY = (
    "numpy_on_raw_argument", "computed_scalar_as_an_option", "rare_protocols_of_arrays",
    "libraries_get_real_arrays", "extension_in_a_backward", "array_changes_its_shape_in_place",
    "lookup_by_a_0d_array_copies", "memory_order_shows", "results_held_in_any_way",
    "subclasses_of_arrays", "argument_has_an_equal_dtype", "cast_to_an_equal_dtype",
    "numpy_finds_arrays_in_any_sequence", "a_view_keeps_the_layout_that_its_base_had",
    "a_saved_view_outlasts_its_bases_shape", "a_view_outlasts_a_new_line_that_changes_its_base",
    "a_count_outgrows_the_dtype_beside_it", "numpy_refuses_floats_as_indices",
    "lookup_by_a_computed_0d_array_copies", "repeated_indices_are_not_in_c_order",
    "method_of_a_real_array_fills_an_argument", "vector_is_stored_as_one_integer",
    "flat_is_indexed_by_a_mask",
)  # fmt: skip
CASES = [
    (module, name)
    for module, name in ALL_CASES
    if name not in NUMPY_ONLY and module is not cases_adversarial  # It leans on NumPy's scalars.
]


@pytest.mark.parametrize(("module", "name"), CASES, ids=[name for _, name in CASES])
def test_decorated_is_undecorated(gpu, module, name, monkeypatch):
    device = sg.get_device(0)
    monkeypatch.setattr(kit, "device", device)
    monkeypatch.setattr(sg.Parameter, "_initial_device", device)
    monkeypatch.setattr(sg.Link, "_device", device)
    check_case(module, name)
