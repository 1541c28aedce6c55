"""Train Chainer Chemistry's gated graph network on random graphs. Plain Chainer code."""

import tempfile

import chainer
import chainer.functions as F
import numpy as np
from chainer import training
from chainer_chemistry.dataset.converters import concat_mols
from chainer_chemistry.models import GGNN, MLP
from chainer_chemistry.models.prediction import GraphConvPredictor


def graphs(count, size=8):
    """The target is the number of bonds between equal atoms, so it takes the graph to learn."""
    atoms = np.random.randint(6, 9, (count, size)).astype(np.int32)
    upper = np.triu(np.random.rand(count, 4, size, size) < 0.08, 1)
    bonds = (upper | upper.swapaxes(2, 3)).astype(np.float32)
    equal = (atoms[:, :, None] == atoms[:, None, :])[:, None]
    target = (bonds * equal).sum(axis=(1, 2, 3))[:, None]
    return chainer.datasets.TupleDataset(atoms, bonds, (target - target.mean()) / target.std())


def main():
    np.random.seed(0)
    predictor = GraphConvPredictor(GGNN(16, 16, n_update_layers=2), MLP(1, 16))
    # The library's own Regressor calls numpy.asscalar, which NumPy 1.23 removed.
    model = chainer.links.Classifier(predictor, lossfun=F.mean_squared_error)
    model.compute_accuracy = False
    optimizer = chainer.optimizers.Adam(0.003).setup(model)
    iterator = chainer.iterators.SerialIterator(graphs(512), 32)
    updater = training.StandardUpdater(iterator, optimizer, converter=concat_mols)
    with tempfile.TemporaryDirectory() as out:
        trainer = training.Trainer(updater, (15, "epoch"), out)
        trainer.extend(report := training.extensions.LogReport())
        trainer.run()
    first, last = report.log[0]["main/loss"], report.log[-1]["main/loss"]
    print(f"chainer-chemistry GGNN: the loss goes from {first:.4f} to {last:.4f}")
    if getattr(updater, "static", False):
        print(" ", chainer.stats(updater.step))
    if not last < first / 4:
        raise SystemExit("the network did not learn")


if __name__ == "__main__":
    main()
