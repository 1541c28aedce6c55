"""Random programs, with random changes of Python state between calls, against eager mode.

STATICGRAPH_TEST_PROGRAMS sets how many. The long mode interprets its schedules, since kernels have
a random test of their own and this one is about recording, guards and effects.
"""

import os
import warnings
from types import SimpleNamespace

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import compiler
from tests.capture.kit import assert_same, grads, params, snap

LONG = int(os.environ.get("STATICGRAPH_TEST_PROGRAMS", 0))

STATEMENTS = [
    "h = F.tanh(self.first(h))",
    "h = self.second(h) * 0.5",
    "h = F.tanh(self.norm(h))",
    "h = self.cell(h)",
    "h = F.dropout(h, self.ratio)",
    "h = h * self.gain",
    "h = h + options.table['shift']",
    "h = h * self.mask",
    "h = h + self.mask.sum()",
    "h = getattr(F, options.activation)(h)",
    "h = F.sigmoid(h) if options.flag else -h",
    "h = h * getattr(self, 'extra', 1.0)",
    "h = F.softmax(h) if not sg.config.train else h",
    "for slope in options.slopes:\n        h = F.leaky_relu(h, slope)",
    "for layer in self.layers:\n        h = F.tanh(layer(h))",
    "h = h - F.tanh(kept)",
    "kept = h",
    "kept = F.transpose(F.transpose(h)[::-1])",
    "h = h + np.tanh(h.array).mean(0)",
    "h = h * 0.5 + sg.as_array(x) / len(x)",
    "h = h + self.first.W[t]",
    "self.last = h",
    "self.first.b.array *= 0.9",
    "sg.report({'mean': F.mean(h)})",
    "with sg.no_backprop_mode():\n        kept = self.second(h)",
    "h = h if float(F.sum(sg.as_array(x)).array) > 0 else h * 2",
    "options.count += 1",
    "h = h + np.random.rand()",
]
ENDINGS = {
    "forward": "return h, kept",
    "backward": "F.sum(h * kept).backward()\n    return h.array, None",
    "step": "optimizer.update(F.softmax_cross_entropy, h + kept, t)\n    return None, h.array",
}
CHANGES = [
    "model.gain = 0.5 + value",
    "model.gain = 1",
    "model.ratio = value / 2",
    "model.mask[0] = value",
    "model.mask = model.mask[::-1]",
    "model.extra = value",
    "vars(model).pop('extra', None)",
    "model.first.W.array *= 0.5",
    "model.first.W.array = model.first.W.array.T",
    "model.second.W = model.first.W",
    "model.second.W.array = model.first.W.array",
    "model.layers.append(L.Linear(3, 3).to_cpu())",
    "model.cell.reset_state()",
    "model.first.disable_update()",
    "model.norm.avg_var = model.norm.avg_var + 1",
    "model.cleargrads()",
    "model.zerograds()",
    "held.append(model.first.b.array)",
    "held.append(model.second.W.grad)",
    "options.table['shift'] = value",
    "options.slopes.append(value)",
    "options.activation = 'sin'",
    "options.flag = not options.flag",
    "optimizer.lr = value / 10",
    "optimizer.setup(model).add_hook(sg.optimizer_hooks.GradientClipping(0.5))",
    "world.train = not world.train",
    "world.rows = 7 - world.rows",
    "world.wrap = sg.Variable",
    "sg.seed(1)",
]


def build(statements, ending):
    """Return a namespace with a model, its optimizer and the function `f`."""
    model = sg.Chain(layers=sg.ChainList(), norm=L.BatchNormalization(3, eps=0.01))
    for name, link in [("first", L.Linear), ("second", L.Linear), ("cell", L.LSTM)]:
        model.add_link(name, link(3, 3))
    vars(model).update(gain=1.0, ratio=0.25, mask=np.ones(3), last=None)
    options = SimpleNamespace(table={"shift": 0.0}, slopes=[0.1], activation="tanh", flag=False)
    options.count = 0
    space = {"F": F, "L": L, "np": np, "sg": sg, "model": model, "options": options, "held": []}
    space["optimizer"] = sg.optimizers.MomentumSGD(0.05).setup(model)
    space["world"] = SimpleNamespace(train=True, rows=4, wrap=np.asarray)
    lines = ["def f(self, x, t):", "h = kept = F.sin(x)", *statements, ENDINGS[ending]]
    exec(compile("\n    ".join(lines), "program.py", "exec"), space)
    return space


def observe(statements, ending, script, decorate):
    np.random.seed(0)
    sg.seed(0)
    with sg.using_config("dtype", np.float64):
        space = build(statements, ending)
        model, world, f, seen = space["model"], space["world"], decorate(space["f"]), []
        for change, space["value"], count in script:
            exec(change, space)
            for _ in range(count):
                x = world.wrap(np.random.randn(world.rows, 3))
                t, observation = np.random.randint(0, 3, world.rows), {}
                if model.cell.h is not None and len(model.cell.h) != world.rows:
                    model.cell.reset_state()
                with sg.using_config("train", world.train), sg.Reporter().scope(observation):
                    h, kept = f(model, x, t)
                if ending == "forward":
                    F.sum(F.sin(h) + kept).backward()
                for state in filter(lambda state: state is not None, (model.cell.h, model.cell.c)):
                    state.unchain_backward()
                state = [model.norm.avg_var, model.cell.h, model.last, space["options"].count]
                seen.append(snap([h, kept, getattr(x, "grad", None), observation, space["held"]]))
                seen.append(snap([params(model), grads(model), state]))
    return seen


@settings(
    max_examples=LONG or 25,
    derandomize=not LONG,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=5),
    st.sampled_from(sorted(ENDINGS)),
    st.lists(
        st.tuples(st.sampled_from(CHANGES), st.floats(0, 1), st.sampled_from([4, 1, 2])),
        min_size=2,
        max_size=4,
    ),
)
def test_decorated_program_is_undecorated(monkeypatch, statements, ending, script):
    if LONG:
        monkeypatch.setattr(compiler, "compile_graph", lambda graph, _: compiler.Interpreted(graph))
    expected = observe(statements, ending, script, lambda function: function)
    with warnings.catch_warnings():
        warnings.simplefilter("error", sg.FallbackWarning)
        assert_same(expected, observe(statements, ending, script, sg.static_graph))
