"""Hazards that come from gradients which cross the boundary of a decorated call."""

import numpy as np

from tests.capture.kit import (
    MUST_COMPILE,
    MUST_REPLAY,
    batches,
    case,
    decorated_mlp,
    grads,
    labels,
    mlp,
    params,
    probe,
    probes,
    snap,
    train,
    training_step,
)


def two_stages(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            hidden = fw.functions.tanh(self.l1(x))
            return hidden, self.l2(hidden * hidden * 0.5)

    return Net()


def on_both_stages(fw, jit, action):
    model, seen = two_stages(fw, jit), []
    for x in map(fw.Variable, batches(5)):
        model.cleargrads()
        hidden, y = model(x)
        found = action(hidden, fw.functions.sum(y * y))
        seen += [snap([found, hidden.grad, x.grad, hidden.creator is None]), grads(model)]
    return seen


@case(MUST_REPLAY)
def one_output_unchained(fw, jit):
    return on_both_stages(fw, jit, lambda hidden, loss: [hidden.unchain(), loss.backward()])


@case(MUST_REPLAY)
def cut_behind_an_inner_output(fw, jit):
    return on_both_stages(
        fw, jit, lambda hidden, loss: [hidden.unchain_backward(), loss.backward()]
    )


@case(MUST_REPLAY)
def gradient_retained(fw, jit):
    return on_both_stages(fw, jit, lambda hidden, loss: loss.backward(retain_grad=True))


@case(MUST_REPLAY)
def gradient_of_an_inner_output(fw, jit):
    return on_both_stages(fw, jit, lambda hidden, loss: fw.grad([loss], [hidden]))


@case(MUST_REPLAY)
def unreached_parameters_keep_no_gradient(fw, jit):
    return on_both_stages(fw, jit, lambda hidden, loss: fw.functions.sum(hidden).backward())


@case(MUST_REPLAY)
def backward_twice(fw, jit):
    return on_both_stages(fw, jit, lambda hidden, loss: [loss.backward(), loss.backward()])


@case(MUST_REPLAY)
def parameters_changed_before_backward(fw, jit):
    model, seen = decorated_mlp(fw, jit)(), []
    for x in batches(6):
        model.cleargrads()
        loss = fw.functions.sum(model(x))
        model.l2.W.array *= 0.5
        model.l1.W.array = model.l1.W.array + 1
        x += 1
        loss.backward()
        seen.append(grads(model))
    return seen


@case(MUST_REPLAY)
def gradients_accumulated_inside(fw, jit):
    model, seen = mlp(fw)(), []
    accumulate = jit(lambda x: fw.functions.sum(model(x)).backward())
    for index, x in enumerate(batches(12)):
        if index % 4 == 0:
            model.cleargrads()
        accumulate(x)
        seen.append(model.l1.W.grad)
    return snap(seen)


@case(MUST_COMPILE)
def backward_inside_through_history_outside(fw, jit):
    model, seen = decorated_mlp(fw, jit)(), []
    finish = jit(lambda y: fw.functions.sum(y * y).backward())
    for index, x in enumerate(batches(9)):
        model.cleargrads()
        y = model(x) if index > 3 else fw.Variable(x[:, :3])
        finish(y)
        seen += [grads(model), snap(y.grad)]
    return seen


@case(MUST_REPLAY)
def gradient_penalty_inside_backward_outside(fw, jit):
    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            x = fw.Variable(x)
            (slope,) = fw.grad([self.body(x)], [x], enable_double_backprop=True)
            return slope * slope

    return probes(fw, Net())


@case(MUST_COMPILE)
def function_node_in_the_middle(fw, jit):
    class Cube(fw.FunctionNode):
        def forward(self, inputs):
            self.retain_inputs((0,))
            return (inputs[0] ** 3,)

        def backward(self, indexes, gys):
            return (3 * self.get_retained_inputs()[0] ** 2 * gys[0],)

    class Net(mlp(fw)):
        @jit
        def forward(self, x):
            hidden = fw.functions.tanh(self.l1(x))
            return self.l2(Cube().apply([hidden])[0] * hidden)

    model = Net()
    return probes(fw, model) + train(training_step(fw, jit, model, fw.optimizers.SGD()), model)


@case(MUST_REPLAY, max_traces=4)
def recurrent_state_in_a_whole_step(fw, jit):
    lstm = fw.links.LSTM(4, 3)
    optimizer = fw.optimizers.SGD(0.3).setup(lstm)

    @jit
    def step(x, t):
        lstm.cleargrads()
        loss = sum(fw.functions.softmax_cross_entropy(lstm(x * k), t) for k in (1, 2))
        loss.backward()
        loss.unchain_backward()
        optimizer.update()
        return loss

    seen = train(step, lstm, 7)
    lstm.reset_state()
    return [seen, train(step, lstm), snap([lstm.h, lstm.c])]


@case(MUST_REPLAY)
def two_players_in_one_step(fw, jit):
    maker, judge = fw.links.Linear(4, 4), mlp(fw)()
    optimizers = [fw.optimizers.SGD(0.2).setup(link) for link in (judge, maker)]

    @jit
    def step(x, t):
        loss = fw.functions.softmax_cross_entropy(judge(maker(x)), t)
        optimizers[0].update(lambda: loss)
        optimizers[1].update(lambda: -loss)
        return loss

    return [train(step, maker, 6), params(judge)]


@case(MUST_REPLAY)
def requires_grad_differs(fw, jit):
    model, seen = decorated_mlp(fw, jit)(), []
    for needs in [True] * 4 + [False] * 4 + [True]:
        x = fw.Variable(batches(1)[0], requires_grad=needs)
        seen += [probe(fw, model, x), snap(x.grad)]
    return seen


@case(MUST_REPLAY)
def chain_trained_with_hooks_and_a_schedule(fw, jit):
    model, optimizer, seen = decorated_mlp(fw, jit)(), fw.optimizers.Adam(0.05), []
    optimizer.setup(model).add_hook(fw.optimizer_hooks.WeightDecay(0.1))

    def look(optimizer):
        seen.append(type(model.l1.W.grad) is np.ndarray)

    for index, (x, t) in enumerate(zip(batches(12), labels(12), strict=True)):
        if index == 8:
            optimizer.add_hook(look)
        optimizer.alpha *= 0.9
        optimizer.update(lambda x, t: fw.functions.softmax_cross_entropy(model(x), t), x, t)
        seen += [params(model), grads(model), optimizer.t]
    return seen
