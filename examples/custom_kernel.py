"""Add an operation of your own: a gated running sum, written as a loop and compiled by numba.

A minimal recurrent network is built on it, and learns to hold the last value that was marked.
"""

import argparse

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L


@sg.kernel(out=lambda keep, new: (new.shape, new.dtype), parallel=True)
def recurrence(keep, new, h):
    """`h[:, t] = keep[:, t] * h[:, t - 1] + new[:, t]`, on (batch, time, units)."""
    for n in range(h.shape[0]):
        for t in range(h.shape[1]):
            for unit in range(h.shape[2]):
                h[n, t, unit] = new[n, t, unit]
                if t > 0:
                    h[n, t, unit] += keep[n, t, unit] * h[n, t - 1, unit]


def delayed(x):
    return F.pad(x[:, :-1], ((0, 0), (1, 0), (0, 0)), "constant")


@recurrence.defvjp
def recurrence_gradient(gh, h, keep, new):
    """The same recurrence, backwards in time. So it has gradients of its own."""
    g_new = recurrence(delayed(keep[:, ::-1]), gh[:, ::-1])[:, ::-1]
    return g_new * delayed(h), g_new


class Holder(sg.Chain):
    def __init__(self, units):
        super().__init__()
        with self.init_scope():
            self.gate, self.value = L.Linear(2, units), L.Linear(2, units)
            self.output = L.Linear(units, 1)

    def forward(self, x):
        keep = F.sigmoid(4 * self.gate(x, n_batch_axes=2))
        h = recurrence(keep, (1 - keep) * self.value(x, n_batch_axes=2))
        return self.output(h, n_batch_axes=2)


def batch(rng, size=32, length=50):
    values, marks = rng.standard_normal((size, length)), rng.random((size, length)) < 0.2
    marks[:, 0] = True
    latest = np.maximum.accumulate(np.where(marks, np.arange(length), 0), 1)
    held = np.take_along_axis(values, latest, 1)
    return np.stack([values, marks], 2).astype(np.float32), held[..., None].astype(np.float32)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--no-static", dest="static", action="store_false", help="run eagerly")
    args = parser.parse_args(argv)

    np.random.seed(0)
    rng, model = np.random.default_rng(0), Holder(16)
    optimizer = sg.optimizers.Adam(0.03).setup(model)
    keep, new, gh = rng.random((3, 2, 5, 3), np.float32)
    sg.gradient_check.check_backward(recurrence, (keep, new), gh, atol=1e-2, rtol=1e-2)

    def step(x, held):
        model.cleargrads()
        loss = F.mean_squared_error(model(x), held)
        loss.backward()
        optimizer.update()
        return loss

    step = sg.static_graph(step, strict=True) if args.static else step
    losses = [step(*batch(rng)).item() for _ in range(args.steps)]
    print(f"loss {losses[-1]:.4f}, from {losses[0]:.4f}")
    return step


if __name__ == "__main__":
    main()
