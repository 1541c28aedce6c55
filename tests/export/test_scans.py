"""Scans in ONNX and in saved schedules."""

import copy
import random
import struct

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.serializers import load_schedule, save_schedule
from staticgraph.support.tree import leaves
from tests.export.running import assert_same, eager, normal, run, session_of
from tests.export.saved.test_saved_schedule import sealed, split
from tests.functions import test_scan as programs


def exportable(program):
    model = programs.Model()
    return lambda x, ids: [y for y in leaves(program(F.scan, model, x, ids)) if y is not None]


def draw(steps, batch):
    return normal(steps, batch, 3), (normal(steps, batch) > 0).astype(np.int32) * 3


def assert_files_are_eager(model, examples, path, **options):
    exported = sg.onnx.export(model, examples[0], **options)
    save_schedule(path, model, examples[0], **options)
    assert "Scan" in [node.op_type for node in exported.graph.node]
    assert struct.unpack_from("<I", path.read_bytes(), 8) == (3,)
    session, loaded = session_of(exported), load_schedule(path)
    for arrays in examples:
        assert_same(run(session, *arrays), eager(model, *arrays))
        assert_same(eager(loaded, *arrays), eager(model, *arrays))


@pytest.mark.parametrize(
    "program",
    [
        programs.last_state_alone, programs.nested_values, programs.closes_over_variables,
        programs.feeds_its_choice_back, programs.has_no_carry, programs.holds_a_scan,
        programs.has_no_kernel,
    ],
)  # fmt: skip
def test_a_scan_stays_a_loop(program, tmp_path):
    assert_files_are_eager(exportable(program), [draw(7, 2)], tmp_path / "saved")


def test_its_length_and_batch_may_be_dynamic(tmp_path):
    examples = [draw(*sizes) for sizes in ((7, 2), (1, 3), (2, 1), (90, 5), (1, 1))]
    options = {
        "input_shapes": [("t", "n", 3), ("t", "n")],
        "size_ranges": {"t": (1, 90), "n": (1, 5)},
    }
    assert_files_are_eager(exportable(programs.recurrent), examples, tmp_path / "saved", **options)


def test_a_recurrent_layer_takes_sequences_of_any_length(tmp_path):
    link, examples = L.NStepBiLSTM(1, 3, 4, 0.5), [[normal(t, 3)] for t in (6, 1, 40)]
    model = lambda x: link(None, None, [x])  # noqa: E731
    options = {"input_shapes": ("t", 3), "size_ranges": {"t": (1, 40)}}
    assert_files_are_eager(model, examples, tmp_path / "saved", **options)


def test_each_step_draws_its_own_numbers():
    def model(x):
        return F.scan(lambda h, _: (h, F.dropout(h)), x, length=3)[1]

    (ys,) = run(session_of(sg.onnx.export(model, normal(100), train=True)), normal(100))
    assert len({(y == 0).tobytes() for y in ys}) == 3


def test_a_carry_that_is_kept_for_the_next_call_is_refused():
    class Summing(sg.Link):
        h = None

        def forward(self, xs):
            first = xs[0] if self.h is None else self.h
            self.h, ys = F.scan(lambda h, x: (h + x, h), first, xs)
            return ys

    with pytest.raises(sg.ExportError, match="carries state"):
        sg.onnx.export(Summing(), normal(5, 3))


def test_a_saved_scan_checks_its_indices(tmp_path):
    x, ids = draw(7, 2)
    save_schedule(tmp_path / "saved", exportable(programs.nested_values), (x, ids))
    ids[5, 1] = 9
    with pytest.raises(IndexError, match="9 is out of range"):
        load_schedule(tmp_path / "saved")(x, ids)


def test_a_damaged_scan_is_refused_or_runs_within_bounds(tmp_path, monkeypatch):
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    path, rng, refused = tmp_path / "saved", random.Random(0), 0
    save_schedule(path, exportable(programs.holds_a_scan), draw(4, 2))
    original, weights = split(path.read_bytes())

    def places(tree):
        keys = tree if isinstance(tree, dict) else range(len(tree))
        for key in keys:
            yield from places(tree[key]) if isinstance(tree[key], list | dict) else [(tree, key)]

    for _ in range(80):
        header = copy.deepcopy(original)
        holder, key = rng.choice(list(places([header["nodes"], header["outputs"]])))
        holder[key] = rng.choice([0, 1, 2, 3, 5, 9, -1, 2**31 - 1, True, None, "scan", "result"])
        path.write_bytes(sealed(header, weights, version=3))
        try:
            loaded = load_schedule(path)
        except ValueError:
            refused += 1
        else:
            loaded(*draw(4, 2))
    assert 50 < refused < 80
    path.write_bytes(sealed(original, weights, version=1))
    with pytest.raises(ValueError, match="needs version 3"):
        load_schedule(path)
