"""Runs a program undecorated and decorated, and compares what was observed."""

import contextlib
import dataclasses
import io
import sys
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import staticgraph as sg
from tests.capture.programs import prelude
from tests.capture.programs.snapshots import MODULE, first_difference, public_items, snapshot


def undecorated(target):
    return target


@dataclasses.dataclass(frozen=True)
class Verdict:
    difference: str | None
    replayed: bool  # Some call ran no Python.
    replayed_before_change: bool  # So a guard alone had to notice the change.


@dataclasses.dataclass(frozen=True)
class Raised:
    type: str
    message: str = dataclasses.field(compare=False)


def compare(program, decorator=sg.static_graph):
    expected, got = Run(program, undecorated), Run(program, decorator)
    if not expected.finished:
        raise RuntimeError(f"program {program.seed} fails undecorated") from expected.errors[-1]
    difference = first_difference(expected.facts, got.facts)
    return Verdict(difference, got.replayed, got.replayed_before_change)


class Run:
    """One run of a program.

    Its globals include the methods in `SERVICES`, a thread `pool`, and `enter`, which enters a
    context until the program ends.
    """

    SERVICES = "jit", "call", "change", "observe", "keep_weakly", "patch"

    def __init__(self, program, decorator):
        self.decorator, self.decorated = decorator, []
        self.facts, self.errors, self.weakly_kept = [], [], []
        self.calls, self.last_change = 0, ""
        self.finished = self.replayed = self.just_replayed = self.replayed_before_change = False
        self.module = types.ModuleType(MODULE)
        code = program.code

        np.random.seed(0)
        sg.seed(0)
        with contextlib.ExitStack() as self.stack:
            enter = self.stack.enter_context
            self.printed = enter(contextlib.redirect_stdout(io.StringIO()))
            self.warnings = enter(warnings.catch_warnings(record=True))
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", prelude.ProgramWarning)
            sys.modules[MODULE] = self.module  # For pickle.
            self.stack.callback(sys.modules.pop, MODULE)
            self.given = {name: getattr(self, name) for name in self.SERVICES}
            self.given.update(enter=enter, pool=enter(ThreadPoolExecutor(1)))
            vars(self.module).update(self.given)
            with self.attempt():
                exec(code, vars(self.module))
                self.observe_state()
                self.finished = True

    @property
    def moment(self):
        return f"[call {self.calls}{self.last_change}]"

    def jit(self, target):
        self.decorated.append(self.decorator(target))
        return self.decorated[-1]

    def patch(self, target, name, value):
        """Set an attribute of something that outlives the program, until the program ends."""
        if hasattr(target, name):
            self.stack.callback(setattr, target, name, getattr(target, name))
        else:
            self.stack.callback(delattr, target, name)
        setattr(target, name, value)

    def keep_weakly(self, array):
        if not any(array is given for given in self.module.inputs):  # Those may be written to.
            self.weakly_kept.append((weakref.ref(array), array.copy()))

    def observe(self, *values, name="observed"):
        subject = values[0] if len(values) == 1 else values
        self.facts += snapshot(subject, f"{self.moment} {name}")

    def observe_state(self):
        given = vars(prelude).keys() | self.given.keys()
        state = {k: v for k, v in public_items(vars(self.module)) if k not in given}
        effects = {
            "printed": self.printed.getvalue(),
            "warnings": len(self.warnings),
            "next_random": np.random.rand(),
            # When an array dies is not promised, but while it lives it keeps its contents.
            "overwritten": any(
                ref() is not None and ref().tobytes() != contents.tobytes()
                for ref, contents in self.weakly_kept
            ),
        }
        self.observe(state, name="state")
        self.observe(effects, name="effects")

    @contextlib.contextmanager
    def attempt(self):
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and not error.args:
                raise  # It is the user's, not the program's.
            self.errors.append(error)
            self.facts.append(
                (f"{self.moment} error", Raised(type(error).__name__, str(error)[:200]))
            )
            self.observe(*[arg for arg in error.args if isinstance(arg, np.ndarray)], name="error")

    def replays_without_python(self):
        if self.decorator is undecorated:
            return 0
        return sum(counts.replays - counts.followed for counts in map(sg.stats, self.decorated))

    @contextlib.contextmanager
    def call(self):
        self.calls += 1
        before = self.replays_without_python()
        with self.attempt():
            yield
        self.just_replayed = self.replays_without_python() > before
        self.replayed |= self.just_replayed

    @contextlib.contextmanager
    def change(self, name):
        self.observe_state()
        self.replayed_before_change |= self.just_replayed
        self.last_change = f", after a change of {name}"
        with self.attempt():
            yield
