"""Check imports of eight architectures against PyTorch. It is no part of CI.

It needs torch, onnxscript and transformers. Each model, in a tiny configuration with random
weights, comes in by `from_torch`, and as a file from each of PyTorch's two exporters. Outputs and
gradients must agree at two sizes, under `strict=True`, and further sizes must not compile again.

    python -m tests.importing.against_pytorch [--ways module file legacy] [resnet bert ...]
"""

import argparse
import functools
import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import staticgraph as sg
import staticgraph.functions as F

WAYS = ("module", "file", "legacy")
TOLERANCE = 2e-4  # Of the largest magnitude.
rng = np.random.default_rng(0)


class Calling(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x, other=None):
        return self.call(self.inner, x) if other is None else self.call(self.inner, x, other)


def block(inputs, outputs, activation, ksize=3, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, ksize, stride, ksize // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class InvertedResidual(nn.Module):
    """MobileNetV3's block, with squeeze and excitation."""

    def __init__(self, inputs, wide, outputs, ksize, stride, activation):
        super().__init__()
        depthwise = block(wide, wide, activation, ksize, stride, wide)
        self.expand = nn.Sequential(block(inputs, wide, activation, 1), depthwise)
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, 8, 1), nn.ReLU()
        self.excite = nn.Sequential(*squeeze, nn.Conv2d(8, wide, 1), nn.Hardsigmoid())
        self.project = block(wide, outputs, nn.Identity, 1)
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x):
        h = self.expand(x)
        y = self.project(h * self.excite(h))
        return x + y if self.is_residual else y


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(a, b, nn.ReLU) for a, b in [(3, 8), (8, 16), (16, 16)]])
        self.norm, self.up = nn.GroupNorm(4, 16), nn.ConvTranspose2d(16, 8, 2, 2)
        self.merge, self.out = block(32, 16, nn.SiLU), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        a = self.down[0](x)
        b = self.down[1](nn.functional.max_pool2d(a, 2))
        c = self.norm(self.down[2](nn.functional.avg_pool2d(b, 2)))
        c = nn.functional.interpolate(c, scale_factor=2, mode="bilinear")
        return self.out(torch.cat([a, self.up(self.merge(torch.cat([b, c], 1)))], 1))


def images(n):
    return [rng.standard_normal((2 + n, 3, 32 + 8 * n, 40 + 16 * n), np.float32)]


def squares(n):
    return [rng.standard_normal((2 + n, 3, 32, 32), np.float32)]


def vectors(n):
    return [rng.standard_normal((2 + n, 5 + 2 * n, 16), np.float32)]


def vectors_and_mask(n):
    (x,) = vectors(n)
    return [x, (np.arange(x.shape[1]) < rng.integers(2, x.shape[1], (len(x), 1))).astype(np.int64)]


def vectors_and_ids(n):
    return [*vectors(n), rng.integers(0, 50, (2 + n, 4 + 3 * n))]


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])
    return Calling(hf.ResNetForImageClassification(config), lambda m, x: m(x).logits), images


def mobilenet_v3():
    blocks = [(8, 16, 8, 3, 1, nn.ReLU), (8, 24, 16, 5, 2, nn.Hardswish)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 16), nn.Hardswish(), nn.Dropout()
    stem, body = block(3, 8, nn.Hardswish, stride=2), [InvertedResidual(*each) for each in blocks]
    return nn.Sequential(stem, *body, *head, nn.Linear(16, 4)), images


def convnext():
    sizes = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}
    model = hf.ConvNextForImageClassification(hf.ConvNextConfig(**sizes))
    return Calling(model, lambda m, x: m(x).logits), images


ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def vit():
    config = hf.ViTConfig(**ENCODER, intermediate_size=24, image_size=32, patch_size=8)
    return Calling(hf.ViTForImageClassification(config), lambda m, x: m(x).logits), squares


def unet():
    return UNet(), images


def bilstm():
    lstm = nn.LSTM(16, 12, 2, batch_first=True, bidirectional=True)
    return Calling(lstm, lambda m, x: m(x)[0]), vectors


def bert():
    def call(model, x, mask):
        # Left to the model, these keep the example's length in the older exporter's file.
        ids = {"token_type_ids": mask * 0, "position_ids": torch.arange(x.shape[1])[None]}
        return model(inputs_embeds=x, attention_mask=mask, **ids).last_hidden_state

    config = hf.BertConfig(**ENCODER, intermediate_size=24, vocab_size=50)
    return Calling(hf.BertModel(config, add_pooling_layer=False), call), vectors_and_mask


def t5():
    def call(model, x, ids):
        return model(inputs_embeds=x, decoder_input_ids=ids, use_cache=False).logits

    config = hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    config._attn_implementation = "eager"  # PyTorch's own exporter fails on the other.
    return Calling(hf.T5ForConditionalGeneration(config), call), vectors_and_ids


MODELS = {f.__name__: f for f in (resnet, mobilenet_v3, convnext, vit, unet, bilstm, bert, t5)}


def imported(module, examples, way, path):
    if way == "module":
        return sg.from_torch(module, *examples)
    tensors = tuple(map(torch.tensor, examples))
    if way == "file":
        shapes = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in examples]
        torch.onnx.export(module, tensors, path, dynamic_shapes=shapes, verbose=False)
    else:
        axes = {f"x{i}": list(range(x.ndim)) for i, x in enumerate(examples)}
        torch.onnx.export(
            module, tensors, path, input_names=[*axes], dynamic_axes=axes, dynamo=False
        )
    return sg.onnx.load(path)


def error_of(ours, theirs):
    assert ours.shape == theirs.shape, (ours.shape, theirs.shape)
    return float(np.abs(ours - theirs.detach().numpy()).max() / theirs.detach().abs().max())


def check(name, way, folder):
    torch.manual_seed(0)
    module, make_inputs = MODELS[name]()
    for key, tensor in module.eval().state_dict().items():  # No statistic or gain stays trivial.
        if tensor.is_floating_point():
            noise = torch.rand_like(tensor) if "running_var" in key else torch.randn_like(tensor)
            tensor += noise * 0.2
    model = imported(module, make_inputs(0), way, folder / f"{name}_{way}.onnx")

    @sg.static_graph(strict=True)
    def step(x, *others):
        model.cleargrads()
        x = sg.Variable(x)
        y = model(x, *others)
        F.sum(F.sin(y)).backward()
        return y.array, x.grad

    worst = 0.0
    for size in (0, 1):
        x, *others = make_inputs(size)
        module.zero_grad()
        tensor = torch.tensor(x, requires_grad=True)
        y = module(tensor, *map(torch.tensor, others))
        y.sin().sum().backward()
        for _ in range(8):
            worst = max(worst, *map(error_of, step(x, *others), (y, tensor.grad)))
    if way == "module":
        theirs = dict(module.named_parameters(remove_duplicate=False))
        largest = max(p.grad.abs().max() for p in theirs.values() if p.grad is not None)
        for path, parameter in model.namedparams():
            wanted = theirs[path[1:].replace("/", ".")].grad.numpy()
            worst = max(worst, float(np.abs(parameter.grad - wanted).max() / largest))
    assert worst < TOLERANCE, worst

    forward, traces = sg.static_graph(model), []
    with sg.no_backprop_mode():
        for size in range(8):
            inputs = make_inputs(size)
            y = forward(*inputs).array
            assert error_of(y, module(*map(torch.tensor, inputs))) < TOLERANCE
            traces.append(sg.stats(forward).traces)
    assert traces[-1] == traces[-4] and not sg.stats(forward).fallbacks, traces
    return f"largest error {worst:.0e}; {traces[-1]} traces for 8 sizes"


class Branching(nn.Linear):
    def forward(self, x, *, scale):
        y = super().forward(x) * scale
        y = y * y.detach() + self.shift.clone()
        return y.relu() if x.shape[1] < 8 else y


def check_from_torch():
    """It keeps the module's mode and frozen weights, and refuses sizes that take another branch."""
    module, (x,) = Branching(16, 4), vectors(0)
    module.bias.requires_grad, module.shift = False, nn.Parameter(torch.randn(4))
    model = sg.from_torch(module, x, scale=np.ones(4, np.float32))
    assert module.training and model.weight.requires_grad and not model.bias.requires_grad
    wanted = module(torch.tensor(x[:1, :1]), scale=2)
    y = model(x[:1, :1], scale=np.full(4, 2, np.float32))
    model.cleargrads()
    F.sum(y).backward()
    wanted.sum().backward()
    pairs = [(model.weight.grad, module.weight.grad), (model.shift.grad, module.shift.grad)]
    assert max(error_of(*pair) for pair in [(y.array, wanted), *pairs]) < TOLERANCE
    with np.testing.assert_raises_regex(sg.ShapeError, "0 to 7"):
        model(*vectors(2), np.ones(4, np.float32))


def check_no_grad():
    """Gradients stop where PyTorch's do, also if the import itself runs without gradients."""

    def call(layer, x):
        with torch.no_grad():
            target = layer(x).mul_(2)
            largest, _ = x.max(-1, keepdim=True)
            with torch.enable_grad():
                live = layer(x).sin()
        return layer(x) * target * largest + live

    def overwrite(layer, x):
        y = layer(x)
        with torch.no_grad():
            y.mul_(2)
        return y

    module, (x,) = Calling(nn.Linear(16, 4), call), vectors(0)
    with torch.no_grad():
        model = sg.from_torch(module, x)
    ours, theirs = sg.Variable(x), torch.tensor(x, requires_grad=True)
    model.cleargrads()
    F.sum(model(ours)).backward()
    module(theirs).sum().backward()
    pairs = (ours.grad, theirs.grad), (model.inner.weight.grad, module.inner.weight.grad)
    assert max(error_of(*pair) for pair in pairs) < TOLERANCE
    with np.testing.assert_raises_regex(sg.onnx.UnsupportedModel, "under no_grad"):
        sg.from_torch(Calling(module.inner, overwrite), x)


def check_branches():
    """Each size gives PyTorch's result, or is refused because the module takes another branch."""
    tests = [
        lambda rows, length: length % 2,
        lambda rows, length: rows == 1,
        lambda rows, length: rows * length < 20 and rows != length,
        lambda rows, length: not (length // rows > 1 or max(rows, length) > 6),
    ]
    for test in tests:

        def call(layer, x, test=test):
            return layer(x) + (1 if test(*x.shape[:2]) else 0)

        module = Calling(nn.Linear(2, 2), call)
        model = sg.from_torch(module, np.ones((3, 5, 2), np.float32))
        for decorated in model, sg.static_graph(model):
            for sizes in itertools.product(range(1, 8), repeat=2):
                x = np.ones((*sizes, 2), np.float32)
                if bool(test(*sizes)) == bool(test(3, 5)):
                    assert error_of(decorated(x).array, module(torch.tensor(x))) < TOLERANCE
                else:
                    np.testing.assert_raises(sg.ShapeError, decorated, x)
    shortcut = Calling(
        nn.Linear(2, 2), lambda layer, x: layer(x.sum(0) if x.shape[0] > 1 else x[0])
    )
    model, x = sg.from_torch(shortcut, np.ones((3, 2), np.float32)), np.float32([[1, 2]])
    assert error_of(model(x).array, shortcut(torch.tensor(x))) < TOLERANCE


def assert_matches(model, module, x):
    """In the result, and in the gradient of each parameter."""
    model.cleargrads()
    module.zero_grad()
    y, wanted = model(x), module(torch.tensor(x))
    F.sum(F.sin(y)).backward()
    wanted.sin().sum().backward()
    assert error_of(y.array, wanted) < TOLERANCE
    for path, parameter in model.namedparams():
        theirs = module.get_parameter(path[1:].replace("/", "."))
        assert error_of(parameter.grad, theirs.grad) < TOLERANCE, path


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gy: -gy)


def check_what_the_exporter_drops():
    """It is kept, or else refused by name."""
    padded, ids = nn.Embedding(3, 2, padding_idx=-1), np.int64([[0, 2, 1], [2, 2, 0]])
    assert_matches(sg.from_torch(padded, ids), padded, ids)
    for call in [
        lambda layer, x: checkpoint(layer, x * layer.weight[0], use_reentrant=True),
        lambda layer, x: layer(x).squeeze(1)[:, : -(-x.shape[1] // 2)],
    ]:
        module = Calling(nn.Linear(16, 4), call)
        model = sg.from_torch(module, *vectors(0))
        for size in range(2):
            assert_matches(model, module, *vectors(size))

    def losing(layer, x):
        layer.calls += 1
        (y := layer(x) * layer.calls).register_hook(torch.neg)
        smoothed = nn.functional.cross_entropy(y, y.argmax(1), label_smoothing=0.1)
        return Reversed.apply(y) * (y + 1).detach_() + smoothed

    module = Calling(nn.Linear(16, 4), losing)
    module.inner.register_buffer("calls", torch.zeros(()))
    lost = "(?s)backward hook.*detach_.*label_smoothing.*of Reversed.*buffer inner.calls"
    with np.testing.assert_raises_regex(sg.onnx.UnsupportedModel, lost):
        sg.from_torch(module, *vectors(0))
    with np.testing.assert_raises_regex(sg.onnx.UnsupportedModel, "result 0 differs"):
        sg.from_torch(nn.AvgPool2d(2, divisor_override=1), *images(0))


def check_examples():
    """They may be nested, or of one value, but the module must take them."""
    lstm, (x,), state = nn.LSTM(16, 2), vectors(1), np.zeros((1, 5, 2), np.float32)
    model = sg.from_torch(lstm, *vectors(0), (state, state))
    state = np.zeros((1, x.shape[1], 2), np.float32)
    assert error_of(model(x, state, state)[0].array, lstm(torch.tensor(x))[0]) < TOLERANCE
    flat = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(4, 4))
    model, (x,) = sg.from_torch(flat, np.ones((2, 3, 9, 9), np.float32)), images(0)
    assert error_of(model(x).array, flat(torch.tensor(x))) < TOLERANCE
    for example in np.ones((2, 3)), np.ones((2, 4), np.float32):
        with np.testing.assert_raises_regex(ValueError, "fails on the examples"):
            sg.from_torch(nn.Linear(3, 2), example)


def check_queries_without_keys():
    def call(layer, x, convert):
        h, is_seen = layer(x)[:, None], (x[:, None, :, :1] > 0) & (x[:, None, None, :, 1] > 0)
        return nn.functional.scaled_dot_product_attention(h, h, h, convert(is_seen))

    for convert in torch.clone, torch.log:
        module = Calling(nn.Linear(16, 4), functools.partial(call, convert=convert))
        assert_matches(sg.from_torch(module, *vectors(0)), module, *vectors(1))


def check_assumed_sizes():
    """PyTorch's own functions branch on sizes too, and `int` and `range` fix them."""
    for call, allowed in [
        (lambda _, x: nn.functional.adaptive_avg_pool2d(x[None], 2), [6]),
        (lambda _, x: x.split(4, 1)[-1], [5, 6, 7, 8]),
        (lambda _, x: sum(x[:, i] for i in range(x.shape[1] // 2)), [6, 7]),
        (lambda _, x: x * int(x.shape[1] ** 0.5), [4, 5, 6, 7, 8]),
    ]:
        module = Calling(None, call)
        model = sg.static_graph(sg.from_torch(module, np.ones((4, 6), np.float32)))
        for length in range(2, 12):
            x = rng.standard_normal((4, length), np.float32)
            if length in allowed:
                assert error_of(model(x).array, module(torch.tensor(x))) < TOLERANCE
            else:
                np.testing.assert_raises(sg.ShapeError, model, x)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--keep", type=Path, help="a folder for the exported files")
    args, failures = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    check_from_torch()
    check_no_grad()
    check_branches()
    check_what_the_exporter_drops()
    check_examples()
    check_queries_without_keys()
    check_assumed_sizes()
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            for way in args.ways:
                try:
                    result = check(name, way, args.keep or Path(folder))
                except Exception as error:
                    failures += 1
                    result = f"FAILED: {error!r:.600} {getattr(error, '__notes__', '')}"
                print(f"{name:13} {way:7} {result}", flush=True)
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
