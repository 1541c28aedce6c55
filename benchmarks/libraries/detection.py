"""One ChainerCV model's results with random weights. Plain Chainer code, run by `__main__.py`."""

import argparse
import sys
import types

import chainer
import numpy as np

# ChainerCV's one compiled module serves GPUs alone, and does not build on Python 3.11 or later.
sys.modules["chainercv.utils.bbox._nms_gpu_post"] = types.SimpleNamespace(_nms_gpu_post=None)


def image(size):
    return np.random.RandomState(1).uniform(0, 255, (3, size, size)).astype(np.float32)


def infer(function, *arguments):
    with chainer.using_config("train", False), chainer.no_backprop_mode():
        return [chainer.as_array(y) for y in function(*arguments)]


def ssd(decorate):
    from chainercv.links.model import ssd

    model, x = ssd.SSD300(n_fg_class=3), image(300)[None] - 128
    found = dict(zip(["offsets", "scores"], infer(decorate(model.__call__), x), strict=True))
    boxes, labels = np.float32([[20, 30, 200, 180], [150, 100, 290, 280]]), np.int32([0, 2])
    targets = [target[None] for target in model.coder.encode(boxes, labels)]
    optimizer = chainer.optimizers.MomentumSGD(1e-5).setup(model)
    for param in model.params():
        is_bias = param.name == "b"
        hook = ssd.GradientScaling(2) if is_bias else chainer.optimizer_hooks.WeightDecay(5e-4)
        param.update_rule.add_hook(hook)

    @decorate
    def step(x, *targets):
        loss = sum(ssd.multibox_loss(*model(x), *targets, 3))
        optimizer.update(lambda: loss)
        return loss.array

    start = model.extractor.conv1_1.W.array.copy()
    found["losses"] = np.array([step(x, *targets) for _ in range(3)])
    return {**found, "first layer's change": model.extractor.conv1_1.W.array - start}, step


def faster_rcnn(decorate):
    from chainercv.links import FasterRCNNVGG16

    model = FasterRCNNVGG16(n_fg_class=3, proposal_creator_params={"n_test_post_nms": 16})
    forward = decorate(model.__call__)
    results = infer(forward, image(128)[None] - 128, [1.0])
    return dict(zip(["offsets", "scores", "regions"], results, strict=False)), forward


def segnet(decorate):
    from chainercv.links import SegNetBasic

    model = SegNetBasic(n_class=3)
    forward = decorate(model.__call__)
    (scores,) = infer(forward, image(48)[None])
    return {"scores": scores, "labels": model.predict([image(48)])[0]}, forward


def main():
    models = {"SSD300": ssd, "FasterRCNNVGG16": faster_rcnn, "SegNetBasic": segnet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("out")
    parser.add_argument("--decorated", action="store_true", help="needs staticgraph")
    args = parser.parse_args()
    np.random.seed(0)  # Both sides then draw the same weights.
    found, function = models[args.model](chainer.static_graph if args.decorated else lambda f: f)
    if args.decorated:
        print(f"{args.model}, decorated: {chainer.stats(function)}", flush=True)
        if chainer.stats(function).fallbacks:
            raise SystemExit(chainer.explain(function) or "some calls ran without compiled code")
    np.savez(args.out, **found)


if __name__ == "__main__":
    main()
