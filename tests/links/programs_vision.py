"""The ImageNet classifiers, from seeded weights. The programs run unchanged under Chainer."""

import numpy as np

import staticgraph as sg
import staticgraph.links as L

PICTURE = np.random.RandomState(0).randint(256, size=(40, 50, 3)).astype(np.uint8)


def features(model, size, *layers):
    with sg.using_config("train", False), sg.no_backprop_mode():
        results = model.extract([PICTURE], layers, size)
    return {name: results[name].array.ravel()[::7] for name in layers}


PROGRAMS = {
    "GoogLeNet": lambda _: features(
        L.GoogLeNet(None), (224, 224), "loss3_fc", "loss1_fc2", "loss2_fc2"
    ),
    # Pillow's versions shrink a picture differently, so this one keeps its size.
    "ResNet50Layers": lambda _: features(L.ResNet50Layers(None), None, "pool5", "fc6"),
    "VGG16Layers": lambda _: {"pool5": features(L.VGG16Layers(None), None, "pool5")["pool5"] * 1e5},
}
