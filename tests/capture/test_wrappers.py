"""However a model is decorated, it copies, pickles, saves and reports as the plain one does."""

import copy
import functools
import io
import pickle
from unittest import mock

import cloudpickle
import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from tests.capture.kit import assert_same, batches, calls, labels, params


class Net(sg.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.layer = L.Linear(4, 3)

    def forward(self, x):
        y = F.tanh(self.layer(x))
        sg.report({"activity": F.mean(y)}, self)
        return y


class NetWithDecoratedMethod(Net):
    forward = sg.static_graph(Net.forward)


def predict(net, x):
    return Net.forward(net, x)


@sg.static_graph
def decorated_predict(net, x):
    return Net.forward(net, x)


class Predictor:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return predict(self.net, x)


def with_forward(make):
    net = Net()
    net.forward = make(net)
    return net


# Each has the plain model, and the decorated one.
WAYS = {
    "method": lambda jit: NetWithDecoratedMethod() if jit is sg.static_graph else Net(),
    "link": lambda jit: jit(Net()),
    "link twice": lambda jit: jit(jit(Net())),
    "bound method": lambda jit: with_forward(lambda net: jit(net.forward)),
    "callable object": lambda jit: with_forward(lambda net: jit(Predictor(net))),
    "partial": lambda jit: with_forward(lambda net: jit(functools.partial(predict, net))),
}
COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "cloudpickle": lambda x: pickle.loads(cloudpickle.dumps(x)),
}
LINK_COPIES = {mode: lambda x, mode=mode: x.copy(mode) for mode in ("share", "copy", "init")}


def alike(program):
    """Run a program undecorated and decorated, and compare what it returns."""
    seen = []
    for jit in (lambda f: f, sg.static_graph):
        np.random.seed(0)
        seen.append(program(jit))
    assert_same(*seen)


@pytest.mark.parametrize("how", COPIES | LINK_COPIES)
@pytest.mark.parametrize("way", WAYS)
def test_a_copy_uses_the_weights_that_a_plain_copy_would(way, how):
    def program(jit):
        original = WAYS[way](jit)
        seen = calls(original, 3)
        clone = (COPIES | LINK_COPIES)[how](original)
        original.layer.W.array *= 2
        clone.layer.b.array = clone.layer.b.array + 1
        seen += calls(clone, 4) + calls(original, 1)
        clone.cleargrads(), original.cleargrads()
        F.sum(clone(batches(1)[0])).backward()
        if jit is sg.static_graph:
            assert sg.stats(clone).replays > sg.stats(clone).followed
        return [seen, params(clone), [model.layer.W.grad is None for model in (clone, original)]]

    alike(program)


@pytest.mark.parametrize("how", ["deepcopy", "pickle", *LINK_COPIES])
@pytest.mark.parametrize("way", ["link", "bound method"])
def test_a_copy_of_its_parent_has_a_decorated_child_of_its_own(way, how):
    def program(jit):
        original = sg.Sequential(WAYS[way](jit), F.relu)
        clone = (COPIES | LINK_COPIES)[how](original)
        clone[0].layer.b.array = clone[0].layer.b.array + 1
        seen = calls(clone, 2)
        assert jit is not sg.static_graph or sg.stats(clone).traces == 1
        return [seen, params(original)]

    alike(program)


@pytest.mark.parametrize("how", COPIES)
def test_a_function_is_copied_by_its_name(how):
    assert COPIES[how](decorated_predict) is decorated_predict


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize(
    "make",
    [lambda net: net.forward, Predictor, lambda net: functools.partial(predict, net)],
    ids=["bound method", "callable object", "partial"],
)
def test_a_callable_is_copied_with_its_model(make, how):
    def program(jit):
        original = jit(make(net := Net()))
        clone = COPIES[how](original)
        net.layer.W.array *= 2
        seen = calls(clone, 2)
        assert jit is not sg.static_graph or sg.stats(clone).replays == 1
        return seen

    alike(program)


@pytest.mark.parametrize("how", COPIES)
def test_a_function_decorated_under_another_name_is_copied_with_its_options(how):
    clone, net = COPIES[how](sg.static_graph(predict, strict=True)), Net()
    assert_same(calls(net, 1), calls(lambda x: clone(net, x), 1))
    with np.errstate(all="raise"), pytest.raises(sg.StaticGraphError):
        clone(net, batches(1)[0])


def test_cloudpickle_takes_a_closure_and_its_model():
    net = Net()
    f = sg.static_graph(lambda x: net(x))
    before = calls(f)
    clone = COPIES["cloudpickle"](f)
    net.layer.W.array *= 2
    assert_same(before, calls(clone))
    assert sg.stats(clone) == sg.stats(f)


@pytest.mark.parametrize("way", WAYS)
def test_checkpoints_pass_between_decorated_and_plain(way):
    decorated, plain = (L.Classifier(WAYS[way](jit)) for jit in (sg.static_graph, lambda f: f))
    calls(decorated.predictor, 3)
    for source, target in [(decorated, plain), (plain, decorated)]:
        source.predictor.layer.b.array += 1
        sg.serializers.save_npz(file := io.BytesIO(), source)
        file.seek(0)
        assert sorted(np.load(file)) == ["predictor/layer/W", "predictor/layer/b"]
        file.seek(0)
        sg.serializers.load_npz(file, target)
        assert_same(calls(source.predictor, 1), calls(target.predictor, 1))


@pytest.mark.parametrize("static", [None, False])
@pytest.mark.parametrize("way", WAYS)
def test_a_trainer_trains_it_and_hears_its_reports(way, static, tmp_path):
    def program(jit):
        model, seen = L.Classifier(WAYS[way](jit)), []
        examples = sg.datasets.TupleDataset(batches(1)[0], labels(1)[0])
        updater = sg.training.StandardUpdater(
            sg.iterators.SerialIterator(examples, 6),
            sg.optimizers.SGD(0.5).setup(model),
            static=static,
        )
        trainer = sg.training.Trainer(updater, (5, "iteration"), out=tmp_path)
        trainer.extend(lambda t: seen.append({k: v.item() for k, v in t.observation.items()}))
        trainer.run()
        assert "main/predictor/activity" in seen[-1]
        assert seen[-1]["main/loss"] < seen[0]["main/loss"]
        return [seen, params(model)]

    alike(program)


def test_a_decorated_link_and_its_original_are_one_model():
    decorated = sg.static_graph(net := Net())
    assert isinstance(decorated, Net) and decorated.layer is net.layer
    with decorated.init_scope():
        decorated.extra = sg.Parameter(1.0, ())
    assert "/extra" in dict(net.namedparams())
    calls(net)
    assert sg.stats(decorated).traces == 0


def test_a_class_of_links_is_refused():
    with pytest.raises(TypeError, match="decorate its forward method, or an instance"):
        sg.static_graph(Net)


@pytest.mark.parametrize("is_nested", [False, True])
def test_defaults_can_be_assigned_on_either_function(is_nested):
    def original(x, scale=1.0, *, shift=0.0):
        return x * scale + shift

    wrapper = sg.static_graph(original)
    call = sg.static_graph(lambda x: wrapper(x)) if is_nested else wrapper

    def results():
        return {call(np.ones(2))[0] for _ in range(5)}

    assert results() == {1} and wrapper.__defaults__ == (1.0,)
    with mock.patch.object(wrapper, "__defaults__", (2.0,)):
        assert results() == {2}
    assert results() == {1}
    wrapper.__kwdefaults__ = {"shift": 10.0}
    assert results() == {11}
    wrapper.__kwdefaults__["shift"] = 20.0
    assert results() == {21}
    original.__defaults__ = (3.0,)
    assert results() == {23}
    assert sg.stats(call).replays > sg.stats(call).followed


def test_a_function_without_defaults_can_be_given_some():
    wrapper = sg.static_graph(lambda x, scale: x * scale)
    for scale in 2.0, 3.0:
        wrapper.__defaults__ = (scale,)
        assert {wrapper(np.ones(2))[0] for _ in range(5)} == {scale}


def test_the_wrapper_refuses_code_that_is_meant_for_the_function():
    a = b = c = d = 1
    for function in lambda: 0, lambda: a, lambda: a + b, lambda: a + b + c, lambda: a + b + c + d:
        with pytest.raises(ValueError, match="free vars"):
            sg.static_graph(function).__code__ = function.__code__
