import copy
import json
import pickle

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.core.optimizer import Hyperparameter
from tests.optimizers.record import RECORD, SETTINGS, trajectory


def prepared(optimizer, dtype=np.float32):
    link = sg.Link()
    with link.init_scope():
        link.p = sg.Parameter(np.ones(2, dtype))
    link.p.grad = np.ones(2, dtype)
    return link.p, optimizer.setup(link)


@pytest.mark.parametrize("decorate", [lambda f: f, sg.static_graph], ids=["eager", "static"])
@pytest.mark.parametrize("name", SETTINGS)
def test_steps_are_chainers(name, decorate):
    expected = json.loads(RECORD.read_text())[name]
    np.testing.assert_allclose(trajectory(sg, name, decorate), expected, rtol=1e-9)


def test_a_hyperparameter_falls_back_to_its_parent():
    parent = Hyperparameter()
    child = Hyperparameter(parent)
    parent.a, parent.b, child.b = 1, 2, 3
    for clone in (child, copy.copy(child), pickle.loads(pickle.dumps(child))):
        assert clone.get_dict() == {"a": 1, "b": 3}
    del child.b
    assert child.b == 2 and not hasattr(child, "c")


def test_hooks_run_in_order_around_the_update():
    (p, optimizer), log = prepared(sg.optimizers.SGD(0.5)), []
    optimizer.add_hook(lambda _: log.append(("post", p.array[0])), "a", timing="post")
    optimizer.add_hook(lambda _: log.append(("pre", p.array[0])), "b")
    with pytest.raises(KeyError):
        optimizer.add_hook(print, "a")
    optimizer.update()
    assert log == [("pre", 1), ("post", 0.5)]


def test_a_disabled_rule_counts_no_steps():
    p, optimizer = prepared(sg.optimizers.Adam())
    p.update_rule.enabled = False
    with pytest.raises(RuntimeError, match="before the first update"):
        _ = optimizer.lr
    optimizer.update()
    assert (optimizer.t, p.update_rule.t, p.array[0]) == (1, 0, 1)


def test_state_is_saved_under_chainers_keys_and_resumes(tmp_path):
    (p, first), (q, second) = prepared(sg.optimizers.Adam(0.1)), prepared(sg.optimizers.Adam(0.1))
    first.update()
    sg.serializers.save_npz(tmp_path / "state", first)
    with np.load(tmp_path / "state") as file:
        assert sorted(file) == ["epoch", "p/m", "p/t", "p/v", "t"]
    sg.serializers.load_npz(tmp_path / "state", second)
    q.array[...] = p.array
    for optimizer in (first, second):
        optimizer.update(lambda link: sg.functions.sum(link.p * 3), optimizer.target)
    np.testing.assert_array_equal(q.array, p.array)


def test_small_steps_add_up_in_a_float32_copy():
    p, optimizer = prepared(sg.optimizers.SGD(1e-4), np.float16)
    optimizer.use_fp32_update()
    for _ in range(100):
        optimizer.update()
    np.testing.assert_allclose(p.array, 0.99, atol=1e-3)


def test_an_adaptive_loss_scale_skips_an_overflow():
    p, optimizer = prepared(sg.optimizers.SGD(0.25))
    optimizer.loss_scaling()
    for _ in range(2):
        optimizer.update(lambda: sg.functions.sum(p))
    with pytest.warns(UserWarning, match="not finite"):
        optimizer.update(lambda: sg.functions.sum(p * np.inf))
    assert p.array[0] == 0.5 and optimizer._loss_scale == 2
