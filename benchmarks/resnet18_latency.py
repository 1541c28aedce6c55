"""ResNet-18's latency on one image, beside ONNX Runtime's on the exported file."""

import argparse
import os
import statistics
import tempfile
import time

import numpy as np
import onnxruntime

import staticgraph as sg
from examples import resnet18

ROUNDS = 5
PAUSE = 0.3  # Seconds for one engine's threads to stop spinning before the other's are timed.


def randomize_statistics(model, rng):
    for link in model.links():
        if isinstance(link, sg.links.BatchNormalization):
            link.avg_mean[...] = rng.normal(0, 0.1, link.avg_mean.shape)
            link.avg_var[...] = rng.uniform(0.5, 1.5, link.avg_var.shape)


def onnx_runtime(model, x, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "resnet18.onnx")
        sg.onnx.export(model, x, path, input_names="x")
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def time_calls(run, seconds):
    time.sleep(PAUSE)
    run()
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3.0, help="of timed calls, per engine")
    parser.add_argument("--weights", help="a safetensors file; without it, weights are random")
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    args = parser.parse_args()
    os.environ["STATICGRAPH_NUM_THREADS"] = str(args.threads)
    onnxruntime.disable_telemetry_events()
    sg.config.train = sg.config.enable_backprop = False

    np.random.seed(0)
    model, rng = resnet18.ResNet18(), np.random.default_rng(0)
    if args.weights:
        resnet18.load_weights(model, args.weights)
    else:
        randomize_statistics(model, rng)
    x = rng.standard_normal((1, 3, resnet18.SIDE, resnet18.SIDE), np.float32)
    engines = {
        "staticgraph": lambda: model(x).array,
        "onnxruntime": onnx_runtime(model, x, args.threads),
    }
    for _ in range(3):
        ours, theirs = (run() for run in engines.values())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())

    times = {name: [] for name in engines}
    for _ in range(ROUNDS):  # Taking turns spreads a change in the machine's load over both.
        for name, run in engines.items():
            times[name] += time_calls(run, args.seconds / ROUNDS)
    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"ResNet-18, batch 1, {args.threads} thread(s), onnxruntime {onnxruntime.__version__}")
    for name, median in medians.items():
        print(f"{name:12} {median * 1e3:7.2f} ms (fastest {min(times[name]) * 1e3:.2f} ms)")
    print(f"speed-up     {medians['onnxruntime'] / medians['staticgraph']:7.2f}x")
    if args.profile:
        with sg.profile() as profile:
            time_calls(engines["staticgraph"], args.seconds / ROUNDS)
        print(profile.table(40))


if __name__ == "__main__":
    main()
