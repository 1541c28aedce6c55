"""A call that fails at any point leaves a whole step, no tracer, and the process as it was.

Python looks for signals when a function starts and when a C function returns. A profiler is told
of both, so it can raise there in a way that repeats, and beside capture's own trace function.
"""

import builtins
import copy
import gc
import inspect
import itertools
import math
import sys

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph.capture import budget
from staticgraph.capture.resizing.policy import Resizing
from staticgraph.capture.tracing.tracer import Tracer

pytestmark = pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer changes the path")

ALPHA, BETA = 0.01, 0.9999


class Training:
    """Every gradient is 1, so the weights and Adam's averages tell how many steps they have had."""

    def __init__(self):
        self.layer = L.Linear(2, 2, initialW=0)
        self.optimizer = sg.optimizers.Adam(ALPHA, BETA, BETA, eps=1e-30).setup(self.layer)
        self.batch, self.history, self.loss = [np.ones((1, 2))], [], None

    def pure_step(self, batch):
        self.layer.cleargrads()
        self.loss = F.sum(self.layer(batch[0]) * getattr(self, "gain", 1.0))
        self.loss.backward()
        self.optimizer.update()

    def followed_step(self, batch):
        self.history.append(batch[0] * 2)
        with sg.using_config("train", True):
            self.pure_step(batch)


def check_whole(training):
    saved = sg.serializers.DictionarySerializer()
    training.optimizer.serialize(saved)
    held = [*training.batch, *training.history, *saved.target.values()]
    held.append(getattr(training.loss, "array", None))
    for param in training.layer.params():
        held += [param.array, param.grad, *(param.update_rule.state or {}).values()]
    assert Tracer not in map(type, held), "a tracer is left"
    training.history.clear()
    steps = training.optimizer.t
    for param in training.layer.params():
        rule = param.update_rule
        assert rule.t == steps, "the counts differ"
        assert abs(param.array / -ALPHA - steps).max() < 1e-3, "the weights are at another step"
        for average in (rule.state or {}).values():
            assert abs(average - (1 - BETA**steps)).max() < 1e-8, "Adam is at another step"


@pytest.fixture
def training(monkeypatch):
    monkeypatch.setattr(budget, "MAX_LOSS", math.inf)  # These tiny steps are to stay followed.
    with sg.using_config("dtype", np.dtype(np.float64)):
        gc.freeze()  # A failed call searches the heap for tracers, and the tests' heap is large.
        callbacks, gc.callbacks[:] = gc.callbacks[:], []  # Hypothesis has one, which must not fail.
        yield Training()
        gc.callbacks += callbacks
        gc.unfreeze()


def process_state():
    return {
        "collector": (gc.get_threshold(), gc.isenabled()),
        "trace function": sys.gettrace(),
        "globals": set(globals()) & set(vars(builtins)),
        "config": (sg.config.train, sg.config.enable_backprop, sg.config.use_static_graph),
        "errstate": np.geterr(),
        "eager result": type(F.relu(np.ones(1)).array),
    }


class Saboteur:
    """Raises once at each place, in as many calls as that takes."""

    def __init__(self, error, accepts):
        self.error, self.accepts, self.places, self.latest = error, accepts, set(), None

    def __call__(self, frame, event, argument):
        # A generator may be running to be closed, where Python drops any exception.
        if event in ("call", "c_return") and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            place = (frame.f_code.co_filename, frame.f_lineno)
            if place not in self.places and self.accepts(frame):
                self.places.add(place)
                self.latest = place
                raise self.error

    def strikes(self, function, *args):
        self.latest = None
        try:
            sys.setprofile(self)
            try:
                function(*args)
            finally:
                sys.setprofile(None)
        except self.error:
            assert self.latest
        return self.latest


def fail_everywhere(training, step, saboteur, prepare=lambda: None):
    before = process_state()
    for count in itertools.count():
        prepare()
        # Now and then a call is watched for a proof, and takes another path.
        place = saboteur.strikes(step, training.batch) or saboteur.strikes(step, training.batch)
        if not place:
            return count
        try:
            assert process_state() == before
            check_whole(training)
            steps = training.optimizer.t
            step(training.batch)
            assert training.optimizer.t == steps + 1
        except Exception as error:
            error.add_note("after a failure at {}:{}".format(*place))
            raise


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_followed_step_fails_anywhere(training, error):
    step = sg.static_graph(training.followed_step)
    for _ in range(4):
        step(training.batch)
    assert fail_everywhere(training, step, Saboteur(error, lambda frame: True)) > 300
    assert sg.stats(step).followed == sg.stats(step).replays


def test_a_step_on_the_rows_of_a_table_is_interrupted_anywhere(training):
    def is_of_rows(frame):
        return frame.f_code.co_filename.endswith(("row_gradients.py", "rowwise.py", "fields.py"))

    training.layer, training.batch = L.EmbedID(1024, 1, initialW=0), [np.arange(1024)]
    training.optimizer = sg.optimizers.LazyAdam(ALPHA, BETA, BETA, 1e-30).setup(training.layer)
    step = sg.static_graph(training.followed_step)
    for _ in range(4):
        step(training.batch)
    assert fail_everywhere(training, step, Saboteur(KeyboardInterrupt, is_of_rows)) > 15


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_update_that_runs_in_pieces_fails_anywhere(training, error):
    def is_half_done(frame):
        is_near = frame.f_code.co_filename.endswith(("transaction.py", "cache.py", "rule.py"))
        return is_near and abs(held[0].flat[0] - held[1].flat[0]) > ALPHA / 2

    held = [param.array for param in training.layer.params()]  # Each write is now a graph break.
    step = sg.static_graph(training.followed_step)
    for _ in range(12):
        step(training.batch)
    assert fail_everywhere(training, step, Saboteur(error, is_half_done)) > 10
    assert held[0] is training.layer.W.array


def test_a_step_that_is_being_proved_is_interrupted_anywhere(training):
    step = sg.static_graph(training.pure_step)
    step(training.batch)
    static, ready_to_prove = step.decoration, copy.copy(step.decoration.prover)
    (shapes,) = static.shapes.values()

    def forget_the_proof():
        static.prover = copy.copy(ready_to_prove)
        static._retire(shapes.replays)
        shapes.replays = []

    def is_of_the_proof(frame):
        return frame.f_code.co_filename.endswith(("transaction.py", "prover.py", "watcher.py"))

    saboteur = Saboteur(KeyboardInterrupt, is_of_the_proof)
    assert fail_everywhere(training, step, saboteur, forget_the_proof) > 30
    assert shapes.replays


def test_a_dry_run_is_interrupted_anywhere(monkeypatch):
    def is_of_the_dry_run(frame):
        return frame.f_code.co_filename.endswith(("attempt.py", "rollback.py", "dry_run.py"))

    def forward(xs):
        holder.y = F.sin(xs[0]) * weight
        return holder.y

    holder, weight, attempts = sg.Link(), sg.Variable(np.ones(2)), []
    learn, f = Resizing.learn, sg.static_graph(forward)
    monkeypatch.setattr(Resizing, "learn", lambda *arguments: attempts.append(arguments))
    for size in range(2, 12):
        if not attempts:
            y = f(xs := [x := sg.Variable(array := np.ones((size, 2)))])
    before, saboteur = process_state(), Saboteur(KeyboardInterrupt, is_of_the_dry_run)
    while place := saboteur.strikes(learn, *attempts[0]):
        assert process_state() == before, place
        assert holder.y is y and xs[0] is x and x.array is array and x.node.shape == array.shape
    assert len(saboteur.places) > 40 and f.decoration.resizing.replays


def test_a_replay_is_interrupted_anywhere(training):
    step = sg.static_graph(training.pure_step)
    for _ in range(4):
        step(training.batch)
    followed = sg.stats(step).followed
    assert fail_everywhere(training, step, Saboteur(KeyboardInterrupt, lambda frame: True)) > 3
    assert sg.stats(step).followed == followed


@pytest.mark.parametrize("error", [ValueError, MemoryError])
@pytest.mark.parametrize("warm_ups", [0, 1, 4])
def test_an_error_at_each_line_leaves_what_came_before(training, error, warm_ups):
    layer, before = training.layer, process_state()

    def lines(batch):
        yield layer.cleargrads()
        training.loss = F.sum(layer(batch[0]))
        yield training.history.append(training.loss.array)
        yield training.loss.backward()
        yield training.optimizer.update()

    @sg.static_graph
    def step(batch, failing):
        for line, _ in enumerate(lines(batch)):
            if line == failing:
                raise error

    for failing in range(4):
        for _ in range(warm_ups):
            step(training.batch, None)
        steps = training.optimizer.t
        with pytest.raises(error):
            step(training.batch, failing)
        assert training.optimizer.t == steps + (failing == 3)
        assert (layer.W.grad is not None) == (failing >= 2)
        assert process_state() == before
        check_whole(training)


def test_a_schedule_without_memory_leaves_the_last_step(training, monkeypatch):
    def fail(*args):
        raise MemoryError

    step = sg.static_graph(training.followed_step)
    for _ in range(3):
        step(training.batch)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("staticgraph.capture.runners.Runner.run", fail)
        step(training.batch)
    check_whole(training)
    step(training.batch)
    check_whole(training)
    assert training.optimizer.t == 4


def test_a_scan_is_interrupted_anywhere_in_its_proof(training):
    def scanning_step(batch):
        training.history.append(F.scan(lambda h, _: (h * 2, None), batch[0], length=5)[0].array)
        training.pure_step(batch)

    step = sg.static_graph(scanning_step)
    step(training.batch)
    saboteur = Saboteur(KeyboardInterrupt, lambda f: f.f_code.co_filename.endswith("proving.py"))
    assert fail_everywhere(training, step, saboteur) > 20
