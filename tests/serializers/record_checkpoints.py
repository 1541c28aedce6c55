"""Write the sample checkpoints and the values they must reproduce.

    python record_checkpoints.py --framework chainer --out DIR

The files in the folder `chainer` come from Chainer 7.8.1 with NumPy 1.23. They were
all saved after 10 updates, which is 15 examples (of 25) into the second epoch:

  model.npz, model.h5   the network, with its batch-normalization statistics
  adam.npz, adam.h5     the optimizer
  snapshot_iter_10      the whole Trainer (an npz file, unsuffixed as Chainer names it)
  expected.npz          outputs at that point, and the losses and log of the uninterrupted run
"""

import argparse
import importlib
import os
import shutil
import tempfile

import numpy as np

SAVED_AT, STOP_AT = 10, 19
SNAPSHOT = f"snapshot_iter_{SAVED_AT}"


def examples(n, seed):
    rs = np.random.RandomState(seed)
    return (
        rs.standard_normal((n, 1, 5, 5)).astype(np.float32),
        rs.randint(0, 7, (n, 3)).astype(np.int32),
        rs.randint(0, 3, n).astype(np.int32),
    )


def make_model(C):
    F, L = C.functions, C.links

    class Net(C.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.conv = L.Convolution2D(
                    None, 2, 3, nobias=True
                )  # sized by the data or the file
                self.bn = L.BatchNormalization(2)
                self.embed = L.EmbedID(7, 4)
                self.lstm = L.LSTM(4, 3)
                self.reader = L.NStepLSTM(1, 4, 2, 0.0)
                self.head = C.ChainList(L.Linear(None, 5), L.Linear(5, 3))
            self.add_persistent("temperature", 1.0)

        def forward(self, image, words):
            seen = F.max_pooling_2d(F.relu(self.bn(self.conv(image))), 2)
            vectors = self.embed(words)
            self.lstm.reset_state()
            for vector in F.separate(vectors, axis=1):
                heard = self.lstm(vector)
            read = self.reader(None, None, list(F.separate(vectors)))[0][0]
            h = F.concat([F.reshape(seen, (len(image), -1)), heard, read])
            return self.head[1](F.tanh(self.head[0](h))) / float(self.temperature)

    return Net()


def predict(C, net):
    with C.using_config("train", False), C.no_backprop_mode():
        return net(*examples(4, 1)[:2]).array


def make_optimizer(C, net):
    # A large eps keeps rounding noise in near-zero gradients from being amplified.
    optimizer = C.optimizers.Adam(alpha=0.03, eps=1e-4)
    optimizer.setup(C.links.Classifier(net))
    return optimizer


def fixed_batch_losses(optimizer):
    """Four updates on one batch; they depend on Adam's m, v and t."""
    losses = []
    for _ in range(4):
        optimizer.update(optimizer.target, *examples(6, 2))
        losses.append(float(optimizer.target.loss.array))
    return np.array(losses)


def make_trainer(C, net, out):
    """Return the trainer and a list that collects the loss of each update."""
    E = C.training.extensions
    optimizer = make_optimizer(C, net)
    # Each order follows from the one before, so resuming needs the saved order but no RNG.
    iterator = C.iterators.SerialIterator(
        C.datasets.TupleDataset(*examples(25, 0)),
        4,
        order_sampler=lambda order, position: (np.asarray(order) * 7 + 3) % 25,
    )
    trainer = C.training.Trainer(
        C.training.StandardUpdater(iterator, optimizer), (STOP_AT, "iteration"), out=out
    )
    valid = C.iterators.SerialIterator(
        C.datasets.TupleDataset(*examples(6, 3)), 3, repeat=False, shuffle=False
    )
    losses = []
    trainer.extend(
        lambda t: losses.append(float(optimizer.target.loss.array)), name="collect", priority=1000
    )
    trainer.extend(E.Evaluator(valid, optimizer.target))
    trainer.extend(E.ExponentialShift("alpha", 0.7), trigger=(3, "iteration"))
    trainer.extend(E.LogReport())
    trainer.extend(
        E.snapshot(), trigger=C.training.triggers.ManualScheduleTrigger([SAVED_AT], "iteration")
    )
    return trainer, losses


def log_table(trainer):
    keys = "epoch", "iteration", "main/loss", "main/accuracy", "validation/main/loss"
    return np.array([[row[k] for k in keys] for row in trainer.get_extension("LogReport").log])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--framework", default="chainer")
    parser.add_argument("--out", required=True)
    args = parser.parse_args()
    C = importlib.import_module(args.framework)
    os.makedirs(args.out, exist_ok=True)
    np.random.seed(0)
    net = make_model(C)
    net.temperature = 0.8
    with tempfile.TemporaryDirectory() as tmp:
        trainer, losses = make_trainer(C, net, tmp)
        trainer.run()
        shutil.copy(os.path.join(tmp, SNAPSHOT), args.out)
        expected = {
            "losses": np.array(losses[SAVED_AT:]),
            "log": log_table(trainer),
            "final": predict(C, net),
        }

        # The same run again, stopped where the snapshot was taken.
        np.random.seed(0)
        net = make_model(C)
        net.temperature = 0.8
        trainer, _ = make_trainer(C, net, tmp)
        trainer.stop_trigger = lambda t: t.updater.iteration >= SAVED_AT
        trainer.run()
    optimizer = trainer.updater.get_optimizer("main")
    for stem, obj in (("model", net), ("adam", optimizer)):
        C.serializers.save_npz(os.path.join(args.out, stem + ".npz"), obj)
        C.serializers.save_hdf5(os.path.join(args.out, stem + ".h5"), obj, compression=None)
    expected["output"] = predict(C, net)
    optimizer.alpha = 0.03  # hyperparameters are not part of a checkpoint
    expected["adam_losses"] = fixed_batch_losses(optimizer)
    np.savez(os.path.join(args.out, "expected.npz"), **expected)


if __name__ == "__main__":
    main()
