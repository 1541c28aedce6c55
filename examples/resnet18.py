"""Classify a photograph with a pretrained ResNet-18, and export the model to ONNX.

Needs `pip install ".[pretrained,onnx]"`. From the Hugging Face hub come the weights (47 MB; Ross
Wightman's timm/resnet18.a1_in1k, Apache-2.0) and ImageNet's class names (as listed with
microsoft/resnet-50, Apache-2.0). The cat is Stefan van der Walt's photograph, CC0, from
scikit-image's sample data.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L

PHOTOGRAPH = Path(__file__).with_name("cat.jpg")
SIDE, CROPPED_SHARE = 224, 0.95
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def convolution(n_in, n_out, ksize, stride):
    return L.Convolution2D(n_in, n_out, ksize, stride, ksize // 2, nobias=True)


def normalization(channels):
    return L.BatchNormalization(channels, eps=1e-5)


class Series(sg.ChainList):
    """Links numbered by position, as PyTorch's are. A `Sequential`'s paths follow another order."""

    def forward(self, x):
        for link in self:
            x = link(x)
        return x


class Block(sg.Chain):
    def __init__(self, n_in, n_out, stride):
        super().__init__()
        self.shrinks = stride > 1
        with self.init_scope():
            self.conv1, self.bn1 = convolution(n_in, n_out, 3, stride), normalization(n_out)
            self.conv2, self.bn2 = convolution(n_out, n_out, 3, 1), normalization(n_out)
            if self.shrinks:
                shortcut = convolution(n_in, n_out, 1, stride)
                self.downsample = Series(shortcut, normalization(n_out))

    def forward(self, x):
        h = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(h + (self.downsample(x) if self.shrinks else x))


def stage(n_in, n_out, stride):
    return Series(Block(n_in, n_out, stride), Block(n_out, n_out, 1))


class ResNet18(sg.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.conv1, self.bn1 = convolution(3, 64, 7, 2), normalization(64)
            self.layer1 = stage(64, 64, 1)
            self.layer2 = stage(64, 128, 2)
            self.layer3 = stage(128, 256, 2)
            self.layer4 = stage(256, 512, 2)
            self.fc = L.Linear(512, 1000)

    @sg.static_graph
    def forward(self, x):
        h = F.max_pooling_2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1, cover_all=False)
        h = self.layer4(self.layer3(self.layer2(self.layer1(h))))
        return self.fc(F.mean(h, axis=(2, 3)))


def load_weights(model, path):
    """Fill the model from a safetensors file that has PyTorch's names."""
    from safetensors.numpy import load_file

    tensors = load_file(path)
    names = {"W": "weight", "b": "bias", "gamma": "weight", "beta": "bias"}
    for key, parameter in model.namedparams():
        *links, name = key[1:].split("/")
        parameter.array[...] = tensors[".".join([*links, names[name]])]
    for key, link in model.namedlinks():
        if isinstance(link, L.BatchNormalization):
            prefix = key[1:].replace("/", ".")
            link.avg_mean[...] = tensors[f"{prefix}.running_mean"]
            link.avg_var[...] = tensors[f"{prefix}.running_var"]


def download_weights():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


def download_class_names():
    from huggingface_hub import hf_hub_download

    settings = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())
    return [settings["id2label"][str(index)] for index in range(1000)]


def prepare(path):
    """Return the middle of a photograph as a batch of one, scaled as the weights expect."""
    from PIL import Image, ImageOps

    side = round(SIDE / CROPPED_SHARE)
    with Image.open(path) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (side, side))
    margin = (side - SIDE) // 2
    pixels = np.asarray(square)[margin : margin + SIDE, margin : margin + SIDE] / 255
    return np.ascontiguousarray(((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None], np.float32)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", type=Path, default=PHOTOGRAPH)
    parser.add_argument("--weights", type=Path, help="a safetensors file, in place of the hub's")
    parser.add_argument("--classes", type=Path, help="a file with a class name on each line")
    parser.add_argument("--out", type=Path, default="resnet18.onnx", help="the file to export to")
    args = parser.parse_args(argv)

    x = prepare(args.photograph)
    model = ResNet18()
    load_weights(model, args.weights or download_weights())
    classes = args.classes.read_text().splitlines() if args.classes else download_class_names()
    with sg.using_config("train", False), sg.no_backprop_mode():
        logits = model(x)
    probabilities = F.softmax(logits).array[0]
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {classes[index]}")

    sg.onnx.export(
        model,
        x,
        args.out,
        input_names="images",
        output_names="logits",
        input_shapes=("batch", 3, "height", "width"),
    )
    print(f"wrote {args.out}")
    return x, logits.array


if __name__ == "__main__":
    main()
