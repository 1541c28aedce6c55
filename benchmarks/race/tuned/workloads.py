"""Sizes, data, initial weights and FLOP counts shared by every engine.

Weights use Chainer's names and layouts; the other engines convert them.
Everything comes from RandomState, whose stream is stable across NumPy versions.
"""

import numpy as np

from benchmarks.race import workload

N_BATCHES = 8
ADAM_LR = 1e-3
SGD_LR, MOMENTUM, WEIGHT_DECAY = 0.05, 0.9, 5e-4
BN_EPS, BN_DECAY, LN_EPS = 2e-5, 0.9, 1e-6
LEAKY_SLOPE = 0.2
VISCOSITY = 0.1

_PUBLIC = {
    "tiny_mlp": {"family": "mlp", "dims": (32, 64, 64, 10), "batch": 32, "act": "relu"},
    "mnist_mlp": {"family": "mlp", "dims": (784, 1000, 1000, 10), "batch": 100, "act": "relu"},
    "resnet8": {
        "family": "resnet",
        "widths": (16, 32, 64),
        "side": 32,
        "classes": 10,
        "batch": 32,
        "act": "relu",
    },
    "char_lstm": {
        "family": "lstm",
        "vocab": 96,
        "embed": 64,
        "hidden": 128,
        "length": 32,
        "batch": 16,
        "clip": 0.1,
    },
    "transformer": {
        "family": "transformer",
        "vocab": 256,
        "width": 128,
        "inner": 512,
        "heads": 4,
        "blocks": 2,
        "length": 64,
        "batch": 16,
        "act": "gelu",
    },
    "pinn": {"family": "pinn", "dims": (2, 32, 32, 32, 1), "batch": 256, "act": "tanh"},
    "policy_infer": {"family": "infer", "dims": (24, 256, 256, 4), "batch": 1, "act": "relu"},
}
_ODD = {
    "tiny_mlp": {"dims": (41, 90, 70, 3), "batch": 20, "act": "tanh"},
    "mnist_mlp": {"dims": (777, 1031, 907, 13), "batch": 97, "act": "leaky_relu"},
    "resnet8": {"widths": (20, 36, 72), "side": 28, "classes": 7, "batch": 27},
    "char_lstm": {"vocab": 83, "embed": 50, "hidden": 150, "length": 27, "batch": 13},
    "transformer": {
        "vocab": 211,
        "width": 120,
        "inner": 440,
        "heads": 3,
        "length": 57,
        "batch": 15,
        "act": "silu",
    },
    "pinn": {"dims": (2, 37, 41, 29, 1), "batch": 211, "act": "sin"},
    "policy_infer": {"dims": (19, 301, 203, 7), "act": "tanh"},
}
NAMES = tuple(_PUBLIC)
CHECKED_STEPS, TOLERANCE = 5, 1e-3


class Workload(workload.Workload):
    suite, PUBLIC, ODD = "tuned", _PUBLIC, _ODD
    checked, tolerance = tuple(range(CHECKED_STEPS)), TOLERANCE
    clip = None

    def variants(self, engine):
        infers = self.family == "infer"
        if engine == "staticgraph-step" and infers:
            return ["plain", "frozen"]
        if engine == "torch-eager":
            extra = {"resnet": ["fused+nchw"], "lstm": ["fused+cell"]}.get(self.family, [])
            return ["plain"] if infers else ["fused", "foreach", *extra]
        if engine == "torch-compile":
            # It cannot differentiate its own backward, so the PINN has only the traced form.
            special = {"pinn": ["whole+cpp"], "lstm": ["whole+cpp+cell", "module"]}
            return special.get(self.family, ["whole+cpp", "module"])
        if engine == "jax-jit":
            return {
                "tiny_mlp": ["flat", "tree"],
                "resnet8": ["tree", "tree+patches"],
                "char_lstm": ["tree", "tree+unroll"],
                "pinn": ["flat", "flat+reverse"],
            }.get(self.name, ["tree"])
        if engine == "onnxruntime":
            return ["run", "bound"] if infers else []
        return ["plain"]

    def thread_counts(self):
        return (2, 1) if self.flops() > 5e7 else (1, 2)

    def stages(self):
        """(input channels, output channels, stride) of each residual block."""
        a, b, c = self.widths
        return [(a, a, 1), (a, b, 2), (b, c, 2)]

    def weights(self):
        rng, out = np.random.RandomState(1), {}

        def normal(key, shape, std, mean=0.0):
            out[key] = rng.normal(mean, std, shape).astype(np.float32)

        def linear(key, n_in, n_out, bias=True):
            normal(key + "/W", (n_out, n_in), n_in**-0.5)
            if bias:
                normal(key + "/b", n_out, 0.05)

        def norm(key, n):
            normal(key + "/gamma", n, 0.05, mean=1.0)
            normal(key + "/beta", n, 0.05)

        def conv_bn(key, n_in, n_out, k):
            normal(key + "/conv/W", (n_out, n_in, k, k), (2 / (n_in * k * k)) ** 0.5)
            norm(key + "/bn", n_out)

        if self.family == "resnet":
            conv_bn("stem", 3, self.widths[0], 3)
            for i, (n_in, n_out, stride) in enumerate(self.stages()):
                conv_bn(f"a{i}", n_in, n_out, 3)
                conv_bn(f"b{i}", n_out, n_out, 3)
                if stride > 1:
                    conv_bn(f"skip{i}", n_in, n_out, 1)
            linear("head", self.widths[-1], self.classes)
        elif self.family == "lstm":
            # Rows are interleaved per unit: candidate, input, forget, output.
            normal("embed/W", (self.vocab, self.embed), 1.0)
            linear("lstm/upward", self.embed, 4 * self.hidden)
            linear("lstm/lateral", self.hidden, 4 * self.hidden, bias=False)
            linear("head", self.hidden, self.vocab)
        elif self.family == "transformer":
            d = self.width
            normal("embed/W", (self.vocab, d), 0.5)
            normal("position", (self.length, d), 0.1)
            for i in range(self.blocks):
                norm(f"block{i}/norm1", d)
                linear(f"block{i}/qkv", d, 3 * d)
                linear(f"block{i}/proj", d, d)
                norm(f"block{i}/norm2", d)
                linear(f"block{i}/up", d, self.inner)
                linear(f"block{i}/down", self.inner, d)
            norm("norm", d)
            linear("head", d, self.vocab)
        else:
            for i, (n_in, n_out) in enumerate(zip(self.dims, self.dims[1:], strict=False)):
                linear(f"l{i}", n_in, n_out)
        return out

    def batches(self):
        """Learnable data, so that a wrong update shows in the next losses."""
        rng, n, out = np.random.RandomState(2), self.batch, []
        if self.family in ("mlp", "resnet"):
            image = self.family == "resnet"
            shape = (3, self.side, self.side) if image else self.dims[:1]
            classes = self.classes if image else self.dims[-1]
            centres = rng.normal(0, 0.3, (classes, 3, 1, 1) if image else (classes, *shape))
            for _ in range(N_BATCHES):
                t = rng.randint(0, classes, n)
                x = centres[t] + rng.normal(0, 1, (n, *shape))
                t = np.where(rng.rand(n) < 0.2, rng.randint(0, classes, n), t)
                out.append((x.astype(np.float32), t.astype(np.int32)))
        elif self.family in ("lstm", "transformer"):
            successors = rng.randint(0, self.vocab, (self.vocab, 3))
            for _ in range(N_BATCHES):
                text = [rng.randint(0, self.vocab, n)]
                for _ in range(self.length):
                    text.append(successors[text[-1], rng.randint(0, 3, n)])
                text = np.array(text, np.int32)  # time-major for the LSTM
                x, t = text[:-1], text[1:]
                if self.family == "transformer":
                    x, t = x.T, t.T
                out.append((x.copy(), t.flatten()))
        elif self.family == "pinn":
            for _ in range(N_BATCHES):
                x, t = rng.uniform(-1, 1, (n, 1)), rng.uniform(0, 1, (n, 1))
                observed = -np.sin(np.pi * x) * np.exp(-t)
                out.append((np.hstack([x, t]).astype(np.float32), observed.astype(np.float32)))
        else:
            out = [
                (rng.normal(0, 1, (n, self.dims[0])).astype(np.float32),) for _ in range(N_BATCHES)
            ]
        return out

    def flops(self):
        if self.family == "resnet":
            side = self.side
            macs = 2 * side * side * 27 * self.widths[0]  # the image needs no gradient
            for n_in, n_out, stride in self.stages():
                side = -(-side // stride)
                macs += 3 * side * side * n_out * (9 * n_in + 9 * n_out + (stride > 1) * n_in)
            macs += 3 * self.widths[-1] * self.classes
        elif self.family == "lstm":
            macs = 3 * self.length * self.hidden * (4 * (self.embed + self.hidden) + self.vocab)
        elif self.family == "transformer":
            block = 4 * self.width + 2 * self.inner + 2 * self.length  # attention counted unmasked
            macs = 3 * self.length * self.width * (self.blocks * block + self.vocab)
        else:
            layers = [a * b for a, b in zip(self.dims, self.dims[1:], strict=False)]
            train = 3 * sum(layers) - layers[0]
            # The PINN carries four quantities through the net: u, u_x, u_t and u_xx.
            macs = {"infer": sum(layers), "mlp": train, "pinn": 4 * train}[self.family]
        return 2 * self.batch * macs
