"""The workloads in Chainer 7's public API, for Chainer itself and for staticgraph."""

import importlib
import math

import numpy as np

from benchmarks.race.tuned import workloads as wl


def build(engine, w, variant):
    package, mode = engine.split("-")
    framework = importlib.import_module(package)
    mode = "frozen" if variant == "frozen" else "chain" if mode == "static" else mode
    step = make_step(framework, w, w.weights(), mode)
    return step, {package: getattr(framework, "__version__", "unknown")}


def make_step(chainer, w, weights, mode, device=-1, read=float):
    """mode: 'eager', 'chain' (forward decorated), 'step' (all decorated) or 'frozen'."""
    F = importlib.import_module(chainer.__name__ + ".functions")
    model = make_model(chainer, w, decorate=mode == "chain")
    params = {name.lstrip("/"): p for name, p in model.namedparams()}
    assert params.keys() == weights.keys(), params.keys() ^ weights.keys()
    for name, p in params.items():
        p.array[...] = weights[name]
    model.to_device(device)

    if mode == "frozen":  # It owns its weights, as ONNX Runtime does.
        frozen = None

        def predict_frozen(x):
            nonlocal frozen
            frozen = frozen or chainer.freeze_model(model, x)
            return frozen(x).array

        return predict_frozen
    if w.family == "infer":

        def predict(x):
            return model(x)

        if mode == "step":
            predict = chainer.static_graph(predict)
        # Set once, like a serving loop inside no_backprop_mode() and using_config('train', False).
        chainer.config.train = False
        chainer.config.enable_backprop = False
        return lambda x: predict(x).array

    def classification_loss(x, t):
        return F.softmax_cross_entropy(model(x), t)

    def burgers_loss(points, observed):
        points = chainer.Variable(points) if isinstance(points, np.ndarray) else points
        u = model(points)
        (du,) = chainer.grad([F.sum(u)], [points], enable_double_backprop=True)
        u_x, u_t = du[:, :1], du[:, 1:]
        (du_x,) = chainer.grad([F.sum(u_x)], [points], enable_double_backprop=True)
        residual = u_t + u * u_x - wl.VISCOSITY * du_x[:, :1]
        return F.mean(F.square(residual)) + F.mean_squared_error(u, observed)

    loss_of = burgers_loss if w.family == "pinn" else classification_loss
    if w.family == "resnet":
        optimizer = chainer.optimizers.MomentumSGD(lr=wl.SGD_LR, momentum=wl.MOMENTUM)
    else:
        optimizer = chainer.optimizers.Adam(alpha=wl.ADAM_LR)
    optimizer.setup(model)
    if w.family == "resnet":
        optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(wl.WEIGHT_DECAY))
    if w.clip:
        optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(w.clip))

    def train(x, t):
        model.cleargrads()
        loss = loss_of(x, t)
        loss.backward()
        optimizer.update()
        return loss

    if mode == "step":
        train = chainer.static_graph(train)
    if w.family == "pinn":
        # The points are differentiated against, so they go in as a Variable.
        return lambda x, t: read(train(chainer.Variable(x), t).array)
    return lambda x, t: read(train(x, t).array)


def make_model(chainer, w, decorate):
    F = importlib.import_module(chainer.__name__ + ".functions")
    L = importlib.import_module(chainer.__name__ + ".links")

    def static(forward):
        if not decorate:
            return forward
        if w.family == "pinn":
            return chainer.static_graph(enable_double_backprop=True)(forward)
        return chainer.static_graph(forward)

    def act(x):
        if w.act == "gelu":
            return 0.5 * x * (1 + F.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        if w.act == "silu":
            return x * F.sigmoid(x)
        if w.act == "leaky_relu":
            return F.leaky_relu(x, slope=wl.LEAKY_SLOPE)
        return getattr(F, w.act)(x)

    class MLP(chainer.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                for i, (n_in, n_out) in enumerate(zip(w.dims, w.dims[1:], strict=False)):
                    setattr(self, f"l{i}", L.Linear(n_in, n_out))

        @static
        def forward(self, x):
            last = len(w.dims) - 2
            for i in range(last):
                x = act(self[f"l{i}"](x))
            return self[f"l{last}"](x)

    class ConvBN(chainer.Chain):
        def __init__(self, n_in, n_out, ksize, stride):
            super().__init__()
            with self.init_scope():
                self.conv = L.Convolution2D(n_in, n_out, ksize, stride, ksize // 2, nobias=True)
                self.bn = L.BatchNormalization(n_out, decay=wl.BN_DECAY, eps=wl.BN_EPS)

        def forward(self, x):
            return self.bn(self.conv(x))

    class ResNet(chainer.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.stem = ConvBN(3, w.widths[0], 3, 1)
                for i, (n_in, n_out, stride) in enumerate(w.stages()):
                    setattr(self, f"a{i}", ConvBN(n_in, n_out, 3, stride))
                    setattr(self, f"b{i}", ConvBN(n_out, n_out, 3, 1))
                    if stride > 1:
                        setattr(self, f"skip{i}", ConvBN(n_in, n_out, 1, stride))
                self.head = L.Linear(w.widths[-1], w.classes)

        @static
        def forward(self, x):
            x = act(self.stem(x))
            for i, (_, _, stride) in enumerate(w.stages()):
                h = self[f"b{i}"](act(self[f"a{i}"](x)))
                x = act(h + (self[f"skip{i}"](x) if stride > 1 else x))
            return self.head(F.mean(x, axis=(2, 3)))

    class CharLSTM(chainer.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.embed = L.EmbedID(w.vocab, w.embed)
                self.lstm = L.StatelessLSTM(w.embed, w.hidden)
                self.head = L.Linear(w.hidden, w.vocab)

        @static
        def forward(self, text):
            c = h = None
            outputs = []
            for x in F.separate(self.embed(text), axis=0):
                c, h = self.lstm(c, h, x)
                outputs.append(h)
            return self.head(F.concat(outputs, axis=0))

    class Block(chainer.Chain):
        def __init__(self):
            super().__init__()
            self.add_persistent("mask", np.triu(np.full((w.length, w.length), -1e9, np.float32), 1))
            with self.init_scope():
                self.norm1 = L.LayerNormalization(w.width, eps=wl.LN_EPS)
                self.qkv = L.Linear(w.width, 3 * w.width)
                self.proj = L.Linear(w.width, w.width)
                self.norm2 = L.LayerNormalization(w.width, eps=wl.LN_EPS)
                self.up = L.Linear(w.width, w.inner)
                self.down = L.Linear(w.inner, w.width)

        def forward(self, x):
            depth = w.width // w.heads
            qkv = F.reshape(self.qkv(self.norm1(x)), (-1, w.length, 3, w.heads, depth))
            q, k, v = F.separate(F.transpose(qkv, (2, 0, 3, 1, 4)), axis=0)
            scores = F.matmul(q, k, transb=True) * depth**-0.5 + self.mask
            mixed = F.matmul(F.softmax(scores, axis=3), v)
            x = x + self.proj(F.reshape(F.transpose(mixed, (0, 2, 1, 3)), (-1, w.width)))
            return x + self.down(act(self.up(self.norm2(x))))

    class Transformer(chainer.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.embed = L.EmbedID(w.vocab, w.width)
                self.position = chainer.Parameter(0.0, (w.length, w.width))
                for i in range(w.blocks):
                    setattr(self, f"block{i}", Block())
                self.norm = L.LayerNormalization(w.width, eps=wl.LN_EPS)
                self.head = L.Linear(w.width, w.vocab)

        @static
        def forward(self, text):
            x = F.reshape(self.embed(text) + self.position, (-1, w.width))
            for i in range(w.blocks):
                x = self[f"block{i}"](x)
            return self.head(self.norm(x))

    return {"resnet": ResNet, "lstm": CharLSTM, "transformer": Transformer}.get(w.family, MLP)()
