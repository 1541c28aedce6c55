"""Writes the source of a program from a seed.

A program has one or two uses of a value. Each value lies in up to two nested holders, the
outermost of which the function reaches from a root, such as a global or an argument. A script
calls the function, changes one of these levels, and calls it again.
"""

import dataclasses
import functools
import linecache
import random
import textwrap
from string import Template

from tests.capture.programs.features import HOLDERS, SURROUNDINGS, USES

# How the function names a root, and how the script does.
ROOTS = {
    "global": ("{}", "{}"),
    "argument": ("{}", "{}"),
    "closure": ("{}", "cells['{}'].cell_contents"),
    "default": ("{}", "defaults['{}']"),
    "self": ("self.{}", "model.{}"),
    "class": ("type(self).{}", "Net.{}"),
}
# The class's `forward`, the statement that makes `model`, and the `step` that the script calls.
THROUGH_MODEL = "lambda *args: model(*args)"
DECORATIONS = {
    "function": ("forward", "model = Net()", "lambda *args, f=jit(forward): f(model, *args)"),
    "lambda": ("forward", "model = Net()", f"jit({THROUGH_MODEL})"),
    "method": ("jit(forward)", "model = Net()", THROUGH_MODEL),
    "link": ("forward", "model = jit(Net())", THROUGH_MODEL),
    "bound": ("forward", "model = Net()\nmodel.forward = jit(model.forward)", THROUGH_MODEL),
    "nested": ("jit(forward)", "model = Net()", f"jit({THROUGH_MODEL})"),
}
# What the function does with `h`, what its caller then does, and how often. Gradients take longer
# to compile.
LOSS = "y = F.sum(self.layer(h) * h)"
TASKS = {
    "numpy": ("y = h", "", 10),
    "forward": ("y = self.layer(h)", "", 3),
    "backward-outside": (LOSS, "result[0].backward()", 1),
    "update-outside": (LOSS, "model.cleargrads()\nresult[0].backward()\noptimizer.update()", 1),
    "backward-inside": (f"{LOSS}\ny.backward()", "", 1),
    "update-inside": (f"self.cleargrads()\n{LOSS}\ny.backward()\noptimizer.update()", "", 3),
}
OPTIMIZERS = ["SGD(0.001)", "MomentumSGD(0.001)", "Adam()"]
# A result's memory may be used again only when the caller has let go of it in every way.
KEEPING = {
    "keep-all": "_kept.append(result)",
    "keep-last": "_kept[:] = [result]",
    "keep-view": "_kept.append(sg.as_array(result[0])[...])",
    "keep-weakly": "keep_weakly(sg.as_array(result[0]))",
    "keep-none": "",
}
CALLS_BEFORE_A_CHANGE = 4  # Replay begins with the third.

SKELETON = Template("""\
from tests.capture.programs.prelude import *

inputs, _kept = [grid(1), grid(2)], []
$definitions

def define($closure):
    def forward($parameters):
        h = x
$body
        return y, dict($outputs)
    return forward

forward = define($closure)
cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or ()))
defaults = forward.__kwdefaults__

class Net(sg.Chain):
    def __init__(self):
        super().__init__()
        self.add_persistent('average', grid(0))
        with self.init_scope():
            self.layer = L.Linear(2, 2, nobias=True, initialW=grid(0.25))

    forward = $method

$model
optimizer = sg.optimizers.$optimizer.setup(model)
step = $step

def calls(count):
    for i in range(count):
        with call():
            result = step($arguments)
            observe(*result, name="result")
$after_call
        observe(model.layer.W.array, model.layer.W.grad, name="weights")

$script
observe(*_kept, name="kept")
""")


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    features: list[str]
    source: str

    @functools.cached_property
    def code(self):
        """The compiled source, under a name by which tracebacks can print its lines."""
        name = f"<program {self.seed}>"
        linecache.cache[name] = len(self.source), None, self.source.splitlines(True), name
        return compile(self.source, name, "exec")


def write(seed):
    return _Writer(seed).program()


def _lines(parts, indent=0):
    return textwrap.indent("\n".join(part.strip() for part in parts if part), " " * indent)


def _fill(text, **names):
    return Template(text).substitute(names)


class _Writer:
    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        self.features, self.definitions, self.attachments = [], [], []
        self.bodies, self.outputs, self.after_call = [], [], []
        self.roots = {kind: [] for kind in ROOTS}
        self.changes = []  # For each level that can change, its name and its statements.

    def pick_name(self, table, weights=None):
        self.features += self.rng.choices(list(table), weights)
        return self.features[-1]

    def pick(self, features):
        """Return a feature, and a function that fills in its code."""
        (feature,) = self.rng.choices(features, [feature.frequency for feature in features])
        self.features.append(feature.name)
        n = len(self.features)

        def fill(text, **names):
            return _fill(text, n=n, out=f"out{n}", **names)

        self.definitions.append(fill(feature.define))
        return feature, fill

    def add_changes(self, name, statements):
        if statements:
            self.changes.append((name, statements))

    def add_use(self):
        use, fill = self.pick(USES)
        inside, outside = self.place(use, fill) if use.make else ("", "")
        self.bodies.append(fill(use.body, it=inside))
        self.after_call.append(fill(use.after_call, it=outside))
        self.add_changes(use.name, [fill(change, it=outside) for change in use.changes])
        if "$out" in use.body:
            self.outputs.append(fill("$out=$out"))

    def place(self, use, fill):
        """Put a use's value in holders, and return how the function and the script reach it."""
        first = self.rng.choice(use.make)
        others = [value for value in [*use.make, *use.later] if value != first]
        # The first is the value at the start, and any may replace it.
        values = [fill(value) for value in [first, *others, *others]]
        levels = []
        for _ in range(self.rng.choice([0, 1, 1, 1, 2])):
            holder, fill_holder = self.pick(HOLDERS)
            levels.append((holder, fill_holder, values))
            make = self.rng.choice(holder.make)
            values = [f"({fill_holder(make, value=value)})" for value in values]

        kind = self.pick_name(ROOTS)
        root = f"root{len(self.features)}"
        self.roots[kind].append(root)
        inside, outside = (form.format(root) for form in ROOTS[kind])
        self.definitions.append(f"{root} = {values[0]}")
        if kind in ("self", "class"):
            self.attachments.append(f"{outside} = {root}")
        self.add_changes(kind, [f"{outside} = {value}" for value in values])

        for holder, fill_holder, held in reversed(levels):
            changes = [fill_holder(c, it=outside, value=v) for c in holder.changes for v in held]
            self.add_changes(holder.name, changes)
            inside, outside = (fill_holder(holder.read, it=it) for it in (inside, outside))
        return inside, outside

    def script(self):
        parts = []
        for _ in range(self.rng.randint(2, 3) if self.changes else 0):
            name, statements = self.rng.choice(self.changes)
            change = _lines([self.rng.choice(statements)], 4)
            parts += [f"calls({CALLS_BEFORE_A_CHANGE})", f"with change({name!r}):\n{change}"]
        return _lines([*parts, f"calls({CALLS_BEFORE_A_CHANGE})"])

    def program(self):
        method, model, step = DECORATIONS[self.pick_name(DECORATIONS)]
        task, after_task, _ = TASKS[self.pick_name(TASKS, [row[-1] for row in TASKS.values()])]
        keeping = KEEPING[self.pick_name(KEEPING)]
        for _ in range(self.rng.choice([1, 1, 2])):
            self.add_use()
        if self.rng.random() < 0.3 or not self.changes:
            feature, fill = self.pick(SURROUNDINGS)
            self.add_changes(feature.name, [fill(change) for change in feature.changes])

        # What does not feed the task may as well follow it, as an error after an update does.
        before, after = [], []
        for body in self.bodies:
            (before if "h = " in body or self.rng.random() < 0.5 else after).append(body)
        defaults = [f"{root}={root}" for root in self.roots["default"]]
        source = SKELETON.substitute(
            definitions=_lines(self.definitions),
            closure=", ".join(self.roots["closure"]),
            parameters=", ".join(
                ["self", "x", *self.roots["argument"], *(["*", *defaults] if defaults else [])]
            ),
            body=_lines([*before, task, *after], 8),
            outputs=", ".join(self.outputs),
            method=method,
            model=_lines([model, *self.attachments]),
            optimizer=self.rng.choice(OPTIMIZERS),
            step=step,
            arguments=", ".join(["inputs[i % 2]", *self.roots["argument"]]),
            after_call=_lines([keeping, *self.after_call, after_task], 12),
            script=self.script(),
        )
        return Program(self.seed, self.features, source)
