"""Small training programs, written once against the API. They run unchanged under Chainer.

A program takes a decorator for its step, and returns its losses and its final state.
"""

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from tests.links.programs_single import drawn, state_of

STEPS = 6


def labels(count, *shape):
    return np.random.randint(count, size=shape).astype(np.int32)


def train(decorate, model, optimizer, loss_of, batch, *hooks):
    optimizer.setup(model)
    for hook in hooks:
        optimizer.add_hook(hook)

    @decorate
    def step(*inputs):
        model.cleargrads()
        loss = loss_of(*inputs)
        loss.backward()
        loss.unchain_backward()
        optimizer.update()
        return loss

    losses = [step(*batch(index)).array for index in range(STEPS)]
    return {"losses": np.array(losses), **state_of(model)}


def cnn_with_batch_normalization(decorate):
    model = sg.Sequential(
        L.Convolution2D(2, 4, 3, pad=1, nobias=True),
        L.BatchNormalization(4),
        F.relu,
        lambda x: F.max_pooling_2d(x, 2),
        L.Convolution2D(None, 6, 3, stride=2, pad=1, nobias=True),
        L.BatchNormalization(6),
        F.relu,
        lambda x: F.average_pooling_2d(x, 2),
        L.Linear(None, 3),
    )
    results = train(
        decorate,
        model,
        sg.optimizers.MomentumSGD(0.05),
        lambda x, t: F.softmax_cross_entropy(model(x), t),
        lambda index: (drawn((8, 2, 7, 7), np.random), labels(3, 8)),
        sg.optimizer_hooks.WeightDecay(0.01),
    )
    with sg.using_config("train", False), sg.no_backprop_mode():
        predictions = decorate(lambda x: model(x))(drawn((4, 2, 7, 7), np.random))
    return {**results, "predictions": predictions.array}


def stateful_lstm(decorate):
    model = sg.Sequential(L.EmbedID(7, 4), L.LSTM(4, 5), L.Linear(5, 7))

    def loss_of(text):
        return sum(F.softmax_cross_entropy(model(text[i]), text[i + 1]) for i in range(3))

    def batch(index):
        if index == 4:
            model[1].reset_state()
        return (labels(7, 4, 3),)

    clipping = sg.optimizer_hooks.GradientClipping(0.5)
    results = train(decorate, model, sg.optimizers.SGD(0.5), loss_of, batch, clipping)
    return {**results, "c": model[1].c.array, "h": model[1].h.array}


class Seq2seq(sg.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(7, 3)
            self.encoder = L.NStepLSTM(1, 3, 4, 0.0)
            self.decoder = L.NStepLSTM(1, 3, 4, 0.0)
            self.head = L.Linear(4, 7)

    def embedded(self, sentences):
        ends = np.cumsum([len(sentence) for sentence in sentences[:-1]])
        return F.split_axis(self.embed(F.concat(sentences, axis=0)), ends, 0)

    def forward(self, sources, targets):
        h, c, _ = self.encoder(None, None, self.embedded([x[::-1] for x in sources]))
        _, _, ys = self.decoder(h, c, self.embedded([t[:-1] for t in targets]))
        expected = F.concat([t[1:] for t in targets], axis=0)
        return F.softmax_cross_entropy(self.head(F.concat(ys, axis=0)), expected)


def ragged_seq2seq(decorate):
    def batch(index):
        lengths = [((2, 3, 1), (3, 2, 4)), ((1, 2), (3, 3))][index % 2]
        return [[labels(7, length) for length in side] for side in lengths]

    model = Seq2seq()
    return train(decorate, model, sg.optimizers.Adam(0.01), model, batch)


def gan_with_two_optimizers(decorate):
    generator = sg.Sequential(
        L.Deconvolution2D(3, 4, 2, nobias=True), L.BatchNormalization(4), F.relu,
        L.Deconvolution2D(4, 1, 4, 2, 1), F.tanh,
    )  # fmt: skip
    critic = sg.Sequential(L.Convolution2D(1, 3, 3, 2, 1), F.leaky_relu, L.Linear(None, 1))
    for_generator = sg.optimizers.Adam(0.01, beta1=0.5).setup(generator)
    for_critic = sg.optimizers.Adam(0.02, beta1=0.5).setup(critic)

    @decorate
    def step(noise, real):
        on_real, on_fake = critic(real), critic(generator(noise))
        critic_loss = F.mean(F.softplus(-on_real)) + F.mean(F.softplus(on_fake))
        generator_loss = F.mean(F.softplus(-on_fake))
        # The second backward pass reads the critic's weights as the first update left them.
        for_critic.update(lambda: critic_loss)
        for_generator.update(lambda: generator_loss)
        return F.stack([critic_loss, generator_loss])

    losses = [
        step(*drawn([(4, 3, 1, 1), (4, 1, 4, 4)], np.random, sg.Variable)).array
        for _ in range(STEPS)
    ]
    return {"losses": np.array(losses), **state_of(sg.ChainList(generator, critic))}


def gradient_penalty(decorate):
    critic = sg.Sequential(
        L.Convolution2D(1, 3, 3, 2, 1, nobias=True), L.BatchNormalization(3), F.tanh,
        lambda x: F.max_pooling_2d(x, 2), L.Linear(None, 5), L.LayerNormalization(5), F.softplus,
        L.Linear(5, 1),
    )  # fmt: skip

    def loss_of(real, fake, share):
        between = sg.Variable(share * real + (1 - share) * fake)
        (slope,) = sg.grad([F.sum(critic(between))], [between], enable_double_backprop=True)
        norms = F.sqrt(F.sum(slope * slope, axis=(1, 2, 3)))
        return F.mean(critic(fake)) - F.mean(critic(real)) + F.mean((norms - 1) ** 2)

    shapes = [(4, 1, 6, 6), (4, 1, 6, 6), (4, 1, 1, 1)]
    return train(
        decorate, critic, sg.optimizers.SGD(0.02), loss_of, lambda _: drawn(shapes, np.random)
    )


class ScaledSoftsign(sg.FunctionNode):
    def forward(self, inputs):
        x, scale = inputs
        self.retain_inputs((0, 1))
        return (scale * x / (1 + np.abs(x)),)

    def backward(self, indexes, grad_outputs):
        (x, scale), (gy,) = self.get_retained_inputs(), grad_outputs
        return gy * scale / (1 + abs(x)) ** 2, F.sum(gy * x / (1 + abs(x)), axis=0)


class LogCosh(sg.Function):
    def forward_cpu(self, inputs):
        return (sg.utils.force_array(np.log(np.cosh(inputs[0] - inputs[1])).sum()),)

    def backward_cpu(self, inputs, grad_outputs):
        return np.tanh(inputs[0] - inputs[1]) * grad_outputs[0], None


def custom_functions(decorate):
    model = sg.Chain(first=L.Linear(3, 4), last=L.Linear(4, 2))
    model.add_param("scale", 4, initializer=1.5)

    def loss_of(x, t):
        (h,) = ScaledSoftsign().apply((model.first(x), model.scale))
        return LogCosh()(model.last(h), t)

    return train(
        decorate,
        model,
        sg.optimizers.SGD(0.1),
        loss_of,
        lambda _: drawn([(5, 3), (5, 2)], np.random),
    )


PROGRAMS = {
    program.__name__: program
    for program in (
        cnn_with_batch_normalization,
        stateful_lstm,
        ragged_seq2seq,
        gan_with_two_optimizers,
        gradient_penalty,
        custom_functions,
    )
}
