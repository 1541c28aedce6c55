"""Gradients of a decorated chain's gradients are compiled, and equal those of eager mode."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph.capture.backward.segment import Segment
from tests.capture.kit import assert_same, grads, mlp, snap


def two_outputs(net, x):
    h = F.tanh(net.l1(x))
    return F.sigmoid(net.l2(h)), h


BODIES = {
    "plain": lambda net, x: (net.body(x),),
    "reads_its_output": lambda net, x: (F.exp(net.body(x) * 0.3),),
    "one_behind_another": two_outputs,
    "passes_gradient_on": lambda net, x: (x + 1,),
    "views": lambda net, x: (F.square(F.matmul(x, net.l1.W.T)).T[1:],),
    "indices": lambda net, x: (F.softmax_cross_entropy(net.body(x), np.arange(6) % 3),),
    "kinks": lambda net, x: (F.max(F.relu(net.l1(x)) ** 3, axis=1), F.log_softmax(x)),
}


def total(ys):
    return sum(F.sum(F.sin(y)) for y in ys)


def slope(ys, x):
    return sg.grad([total(ys)], [x], enable_double_backprop=True)[0]


def third_order(net, x, ys):
    first = slope(ys, x)
    second = slope([first], x)
    (total([second, *ys]) + F.sum(first * first)).backward()
    return [first, second]


def through_backward(net, x, ys):
    total(ys[:1]).backward(enable_double_backprop=True)
    found = [v.grad_var for v in (x, *net.params()) if v.grad is not None]
    total(found).backward()
    return found


def towards_outputs(net, x, ys):
    return sg.grad([total([slope(ys, x)])], [*ys, x])


def given_gradient(net, x, ys):
    gy = sg.Variable(np.full(ys[0].shape, 0.5))
    (first,) = sg.grad(ys[:1], [x], [gy], enable_double_backprop=True)
    total([first]).backward()
    return [first, gy.grad]


def after(change, retain_grad=False):
    def use(net, x, ys):
        first = slope(ys, x)
        second = slope([first], x)
        losses = [total(ys), total([first]), total([second])]
        change(net, ys, first, second)
        for loss in losses:
            loss.backward(retain_grad=retain_grad)
        return [first.grad, ys[0].grad]

    return use


def update_in_place(net, *_):
    for param in net.params():
        param.array *= 0.5


USES = {
    "third_order": third_order,
    "through_backward": through_backward,
    "towards_outputs": towards_outputs,
    "given_gradient": given_gradient,
    "updated": after(update_in_place),
    "retained": after(lambda *_: None, retain_grad=True),
    "output_unchained": after(lambda net, ys, *_: ys[0].unchain()),
    "cut_behind_output": after(lambda net, ys, *_: ys[0].unchain_backward()),
    "cut_behind_gradient": after(lambda net, ys, first, second: second.unchain_backward()),
}


def network(jit, body):
    class Net(mlp(sg)):
        @jit
        def forward(self, x):
            return body(self, x)

    np.random.seed(0)
    with sg.using_config("dtype", np.float64):  # Third derivatives magnify rounding.
        return Net()


def points(count):
    return map(sg.Variable, np.random.RandomState(1).randn(count, 6, 4))


@pytest.mark.parametrize("body", BODIES)
def test_higher_gradients_match_eager_mode(body):
    def observe(jit, use):
        net, seen = models[jit], []
        for x in points(2):
            net.cleargrads()
            seen.append(snap([use(net, x, net(x)), x.grad, grads(net)]))
        return seen

    models = {jit: network(jit, BODIES[body]) for jit in (lambda f: f, sg.static_graph)}
    for name, use in USES.items():
        assert_same(*[observe(jit, use) for jit in models], name)


def test_each_order_is_one_creator_and_compiles_once():
    net, tapes = network(sg.static_graph, BODIES["plain"]), set()
    for x in points(3):
        value = net(x)[0]
        for _ in range(3):
            (value,) = sg.grad([F.sum(value)], [x], enable_double_backprop=True)
            assert type(value.creator) is Segment
            tapes.add(value.creator.tape)
    assert len(tapes) == 3


def test_a_changing_number_reaches_second_gradients():
    def observe(jit):
        net, seen = network(jit, lambda net, x: (F.tanh(net.body(x) * net.scale),)), []
        for index, x in enumerate(points(4)):
            net.scale = 1 + index / 4
            seen.append(snap([third_order(net, x, net(x)), x.grad]))
        return seen

    assert_same(observe(lambda f: f), observe(sg.static_graph))


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda x: x.T, id="view_of_the_seed"),
        pytest.param(lambda x: F.sin(x).reshape(2, 12).T, id="copy_of_the_seed"),
        pytest.param(lambda x: F.sin(x).reshape(2, 12), id="reshaped_seed"),
        pytest.param(lambda x: F.sin(x).reshape(12, 2).T, id="transposed_and_reshaped_seed"),
        pytest.param(F.sum, id="read_only_broadcast"),
        pytest.param(lambda x: F.scan(lambda h, row: (h * row, h), x[0], x)[0], id="last_carry"),
        pytest.param(lambda x: F.scan(lambda h, row: (h, h * row), x[0], x)[1], id="stack"),
    ],
)
def test_gradients_share_memory_with_their_seed_as_in_eager_mode(body):
    def observe(function):
        seen = []
        for x, order in zip(points(4), "CFCF", strict=True):
            y = function(x)
            seed = sg.Variable(np.full(y.shape, 0.5, order=order))
            (first,) = sg.grad([y], [x], [seed], enable_double_backprop=True)
            loss = total([first])
            seed.array *= 3
            loss.backward()
            seen.append(snap([first, first.array.flags.writeable, x.grad, seed.grad]))
        return seen

    assert_same(observe(body), observe(sg.static_graph(lambda x: body(x))))
