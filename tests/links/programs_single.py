"""Each layer on its own: its seeded weights, then outputs, gradients and state over a few calls.

A program takes a decorator and returns named arrays. It runs unchanged under Chainer.
"""

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import link_hooks
from staticgraph.backends.cuda import to_cpu
from tests.functions.table import leaves

IMAGES, ROWS, STATE = (2, 4, 5, 6), (3, 4), (3, 2)
RAGGED = [(2, 4), (3, 4), (1, 4), (3, 4)]


def state_of(model):
    """Return copies of the parameters and persistent values, by path."""
    state = {path: to_cpu(param.array).copy() for path, param in model.namedparams()}
    for path, link in model.namedlinks():
        for name in sorted(link._persistent):
            value = getattr(link, name)
            state[f"{path}:{name}"] = np.array(value if np.isscalar(value) else to_cpu(value))
    return state


def drawn(shapes, rng, wrap=np.asarray):
    if isinstance(shapes, list):
        return [drawn(shape, rng, wrap) for shape in shapes]
    return None if shapes is None else wrap(rng.standard_normal(shapes).astype(np.float32))


def layer(build, *shapes, **options):
    """Call a layer twice while training, and once at test time."""

    def program(decorate, device=-1):
        link, rng, results = build(), np.random.RandomState(1), {}
        link.to_device(device)

        @decorate
        def step(inputs):
            link.cleargrads()
            ys = leaves(link(*inputs, **options))
            sum(F.sum(F.sin(y)) for y in ys).backward()
            for y in ys:
                y.unchain_backward()
            return ys

        for call, train in enumerate((True, True, False)):
            inputs = drawn(list(shapes), rng, lambda x: sg.Variable(link.device.send(x)))
            with sg.using_config("train", train):
                ys = step(inputs)
            results |= {f"call {call} output {i}": y.array for i, y in enumerate(ys)}
        results |= {f"input {i} grad": x.grad for i, x in enumerate(leaves(inputs))}
        for path, param in link.namedparams():
            results[f"{path} grad"] = np.zeros(param.shape) if param.grad is None else param.grad
        return {name: to_cpu(array) for name, array in results.items()} | state_of(link)

    return program


def hooked(link, hook):
    link.add_hook(hook)
    return link


NOISE = sg.initializers.Normal(0.5)
SPECTRAL = link_hooks.SpectralNormalization

PROGRAMS = {
    "Convolution1D": layer(lambda: L.Convolution1D(4, 2, 3, 2, cover_all=True), (2, 4, 6)),
    "Convolution2D": layer(
        lambda: L.Convolution2D(4, 6, 3, 2, 1, initial_bias=NOISE, groups=2), IMAGES
    ),
    "Convolution2D-lazy": layer(lambda: L.Convolution2D(3, (2, 3), initial_bias=NOISE), IMAGES),
    "Convolution2D-from_params": layer(
        lambda: L.Convolution2D.from_params(
            drawn((2, 4, 1, 2), np.random), drawn((2,), np.random), 2
        ),
        IMAGES,
    ),
    "Convolution3D": layer(lambda: L.Convolution3D(None, 2, 2, nobias=True), (1, 2, 3, 3, 3)),
    "ConvolutionND": layer(lambda: L.ConvolutionND(2, 4, 2, 2, dilate=2), IMAGES),
    "DilatedConvolution2D": layer(lambda: L.DilatedConvolution2D(4, 2, 2, 1, 1, 3), IMAGES),
    "Deconvolution1D": layer(lambda: L.Deconvolution1D(4, 2, 3, 2, outsize=(14,)), (2, 4, 6)),
    "Deconvolution2D": layer(lambda: L.Deconvolution2D(None, 2, 2, 2, 2, groups=2), IMAGES),
    "Deconvolution3D": layer(lambda: L.Deconvolution3D(2, 1, 2), (1, 2, 2, 3, 2)),
    "DeconvolutionND": layer(lambda: L.DeconvolutionND(1, 4, 2, 3, initial_bias=NOISE), (2, 4, 3)),
    "DepthwiseConvolution2D": layer(lambda: L.DepthwiseConvolution2D(None, 2, 3, 2), IMAGES),
    "LocalConvolution2D": layer(lambda: L.LocalConvolution2D(None, 2, ksize=3), (2, 3, 5, 5)),
    "DeformableConvolution2D": layer(
        lambda: L.DeformableConvolution2D(4, 2, 2, 2, deform_initialW=NOISE), IMAGES
    ),
    "MLPConvolution2D": layer(lambda: L.MLPConvolution2D(4, (3, 2, 2), 3, 2), IMAGES),
    "Inception": layer(lambda: L.Inception(4, 1, 2, 1, 2, 1, 1), IMAGES),
    "InceptionBN": layer(lambda: L.InceptionBN(4, 1, 2, 1, 2, 1, "avg", 1), IMAGES),
    "InceptionBN-strided": layer(lambda: L.InceptionBN(4, 0, 2, 1, 2, 1, "max", stride=2), IMAGES),
    "BatchNormalization": layer(lambda: L.BatchNormalization(4, initial_gamma=NOISE), IMAGES),
    "BatchNormalization-lazy": layer(lambda: L.BatchNormalization(axis=0, use_gamma=False), ROWS),
    "BatchNormalization-finetune": layer(
        lambda: L.BatchNormalization(4, use_beta=False, initial_avg_var=3), ROWS, finetune=True
    ),
    "BatchRenormalization": layer(lambda: L.BatchRenormalization(4, 2, 0.3), ROWS),
    "DecorrelatedBatchNormalization": layer(
        lambda: sg.Sequential(L.Linear(4, 4), L.DecorrelatedBatchNormalization(4, 2)), (8, 4)
    ),
    "LayerNormalization": layer(lambda: L.LayerNormalization(initial_beta=NOISE), ROWS),
    "GroupNormalization": layer(lambda: L.GroupNormalization(2, initial_gamma=NOISE), IMAGES),
    "LSTM": layer(lambda: L.LSTM(4, 2, bias_init=NOISE), ROWS),
    "LSTM-lazy": layer(lambda: L.LSTM(2, upward_init=NOISE, forget_bias_init=3), ROWS),
    "StatelessLSTM": layer(lambda: L.StatelessLSTM(4, 2), STATE, STATE, ROWS),
    "StatefulPeepholeLSTM": layer(lambda: L.StatefulPeepholeLSTM(4, 2), ROWS),
    "StatefulZoneoutLSTM": layer(lambda: L.StatefulZoneoutLSTM(4, 2, 0.0, 0.0), ROWS),
    "ChildSumTreeLSTM": layer(lambda: L.ChildSumTreeLSTM(4, 2), STATE, None, STATE, None, ROWS),
    "ChildSumTreeLSTM-leaf": layer(lambda: L.ChildSumTreeLSTM(4, 2), ROWS),
    "NaryTreeLSTM": layer(lambda: L.NaryTreeLSTM(4, 2), STATE, STATE, STATE, None, None),
    "GRU": layer(lambda: L.GRU(4, 2, bias_init=0.5), ROWS),
    "StatefulGRU": layer(lambda: L.StatefulGRU(None, 2, NOISE), ROWS),
    "StatelessGRU": layer(lambda: L.StatelessGRU(4, 2, inner_init=NOISE), STATE, ROWS),
    "StatefulMGU": layer(lambda: L.StatefulMGU(4, 2), ROWS),
    "StatelessMGU": layer(lambda: L.StatelessMGU(4, 2), STATE, ROWS),
    "NStepLSTM": layer(lambda: L.NStepLSTM(2, 4, 2, 0.0), (2, 4, 2), None, RAGGED),
    "NStepBiLSTM": layer(lambda: L.NStepBiLSTM(1, 4, 2, 0.0), None, (2, 2, 2), [(2, 4)] * 2),
    "NStepGRU": layer(lambda: L.NStepGRU(1, 4, 2, 0.0, initial_bias=NOISE), None, RAGGED),
    "NStepBiGRU": layer(lambda: L.NStepBiGRU(1, 4, 2, 0.0), (2, 4, 2), RAGGED),
    "NStepRNNTanh": layer(lambda: L.NStepRNNTanh(1, 4, 2, 0.0), None, RAGGED),
    "NStepRNNReLU": layer(lambda: L.NStepRNNReLU(1, 4, 2, 0.0), None, RAGGED),
    "NStepBiRNNTanh": layer(lambda: L.NStepBiRNNTanh(2, 4, 2, 0.0), None, RAGGED),
    "NStepBiRNNReLU": layer(lambda: L.NStepBiRNNReLU(1, 4, 2, 0.0), None, RAGGED),
    "SpectralNormalization": layer(
        lambda: hooked(L.Linear(4, 3), SPECTRAL(2, use_gamma=True)), ROWS
    ),
    "SpectralNormalization-lazy": layer(
        lambda: hooked(L.Deconvolution2D(None, 2, 1), SPECTRAL(factor=0.5)), IMAGES
    ),
    "WeightStandardization": layer(
        lambda: hooked(L.Convolution2D(4, 2, 3), link_hooks.WeightStandardization()), IMAGES
    ),
}
