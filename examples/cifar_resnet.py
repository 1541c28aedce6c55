"""Train a residual network of 6n+2 layers on CIFAR-10."""

import argparse

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import training
from staticgraph.training import extensions


def conv_bn(inputs, outputs, ksize, stride=1):
    he = sg.initializers.HeNormal()
    conv = L.Convolution2D(inputs, outputs, ksize, stride, ksize // 2, nobias=True, initialW=he)
    return sg.Sequential(conv, L.BatchNormalization(outputs))


class Block(sg.Chain):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs  # Twice the channels on half the grid.
        with self.init_scope():
            self.first = conv_bn(inputs, outputs, 3, stride)
            self.second = conv_bn(outputs, outputs, 3)
            self.shortcut = conv_bn(inputs, outputs, 1, stride) if stride > 1 else F.identity

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet(sg.Chain):
    def __init__(self, n):
        super().__init__()
        widths = [16] * n + [32] * n + [64] * n
        with self.init_scope():
            self.stem = conv_bn(3, 16, 3)
            self.blocks = sg.Sequential(*map(Block, [16, *widths], widths))
            self.out = L.Linear(64, 10)

    def forward(self, x):
        return self.out(F.mean(self.blocks(F.relu(self.stem(x))), axis=(2, 3)))


def crop_and_flip(example):
    image, label = example
    top, left = np.random.randint(9, size=2)
    image = np.pad(image, [(0, 0), (4, 4), (4, 4)])[:, top : top + 32, left : left + 32]
    return image[:, :, :: np.random.choice([1, -1])], label


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="folder with cifar-10-python.tar.gz; default: download it")
    parser.add_argument("--n", type=int, default=1, help="blocks in each of the three stages")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch", type=int, default=100)
    parser.add_argument("--device", default="-1", help="-1 for the CPU, 0 for the first GPU")
    parser.add_argument("--out", default="result")
    parser.add_argument("--no-static", dest="static", action="store_false", help="run eagerly")
    args = parser.parse_args(argv)

    np.random.seed(0)
    train, test = sg.datasets.get_cifar10(folder=args.data)
    augmented = sg.datasets.TransformDataset(train, crop_and_flip)
    train_batches = sg.iterators.SerialIterator(augmented, args.batch)
    test_batches = sg.iterators.SerialIterator(test, args.batch, repeat=False, shuffle=False)
    model = L.Classifier(ResNet(args.n)).to_device(args.device)
    optimizer = sg.optimizers.MomentumSGD(lr=0.1).setup(model)
    optimizer.add_hook(sg.optimizer_hooks.WeightDecay(1e-4))

    updater = training.StandardUpdater(
        train_batches, optimizer, device=args.device, static=args.static
    )
    trainer = training.Trainer(updater, (args.epochs, "epoch"), args.out)
    drops = training.triggers.ManualScheduleTrigger(
        [args.epochs * 0.5, args.epochs * 0.75], "epoch"
    )
    trainer.extend(extensions.ExponentialShift("lr", 0.1), trigger=drops)
    trainer.extend(
        extensions.Evaluator(test_batches, model, device=args.device, static=args.static)
    )
    trainer.extend(extensions.LogReport())
    columns = ["epoch", "main/loss", "main/accuracy", "validation/main/accuracy", "elapsed_time"]
    trainer.extend(extensions.PrintReport(columns))
    trainer.extend(extensions.ProgressBar(update_interval=10))
    trainer.run()
    return updater.step


if __name__ == "__main__":
    main()
