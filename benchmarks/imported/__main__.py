"""Time imported models beside ONNX Runtime on the same file, and a fine-tuning step beside PyTorch.

The engines take turns, and their results are compared. MiniLM comes from the Hugging Face Hub.
ResNet-50 has random weights, and is written by PyTorch's exporter.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from examples import minilm
from examples.sentences import read_sentences

PAUSE = 0.2  # Seconds for one engine's threads to stop spinning before the other's are timed.
RATE = 2e-5
rng = np.random.default_rng(0)


def sentences(count):
    found = read_sentences("\n\n".join(topics.values()))
    return [" ".join(found[i]) for i in rng.permutation(len(found))[:count]]


def timed(function):
    def run():
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return run


def take_turns(args, *engines):
    """Return the median seconds of functions, each of which times itself."""
    times = [[] for _ in engines]
    for _ in range(args.rounds):
        for run, own in zip(engines, times, strict=True):
            time.sleep(PAUSE)
            end = time.perf_counter() + args.seconds / args.rounds
            own.append(run())
            while time.perf_counter() < end:
                own.append(run())
    if args.profile:
        with sg.profile() as profile:
            engines[1]()
        print(profile.table(25))
    return [statistics.median(own) for own in times]


def beside_onnx_runtime(args, path, batches, warm_up, **axes):
    """Return the rival's, the decorated and the frozen model's seconds a batch, and our counts."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    model = sg.static_graph(sg.onnx.load(path))
    frozen = sg.freeze_model(model, batches[0], **axes)
    feeds = [dict(zip([x.name for x in model.input_ports], b, strict=True)) for b in batches]
    with sg.no_backprop_mode():
        for batch in warm_up:
            model(*batch)
        for batch, feed in zip(batches[:3], feeds, strict=False):
            wanted = session.run(None, feed)[0]
            for y in (model(*batch), frozen(*batch)):
                np.testing.assert_allclose(y.array, wanted, 0, 1e-3 * np.abs(wanted).max())

        def ours(function):
            for batch in batches:
                function(*batch)

        def theirs():
            for feed in feeds:
                session.run(None, feed)

        medians = take_turns(args, *map(timed, [theirs, lambda: ours(model), lambda: ours(frozen)]))
    return [median / len(batches) for median in medians], sg.stats(model)


def minilm_on(batch, length):
    def case(args):
        ids = rng.integers(1000, 30000, (batch, length))
        inputs = [(ids, np.ones_like(ids), np.zeros_like(ids))]
        return beside_onnx_runtime(args, minilm.find(minilm.MODEL), inputs, inputs * 4)

    return case


def stream_of(size):
    def case(args):
        tokenizer, texts = minilm.load_tokenizer(), sentences(args.warm_up + args.sentences)
        pairs = [minilm.encode(tokenizer, texts[i : i + size]) for i in range(0, len(texts), size)]
        batches = [(ids, mask, np.zeros_like(ids)) for ids, mask in pairs]
        start = args.warm_up // size
        axes = {"input_shapes": [(size, "length")] * 3, "size_ranges": {"length": (1, 512)}}
        return beside_onnx_runtime(
            args, minilm.find(minilm.MODEL), batches[start:], batches[:start], **axes
        )

    return case


def in_torch(args, *words):
    command = [args.torch_python, str(Path(__file__).with_name("in_torch.py")), *map(str, words)]
    environment = os.environ | {"OMP_NUM_THREADS": str(args.threads)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    return subprocess.Popen(command, env=environment, **pipes)


def resnet50_on(batch):
    def case(args):
        if not (path := args.folder / "resnet50.onnx").exists():
            with in_torch(args, "export", path) as exporter:
                exporter.communicate()
        inputs = [(rng.standard_normal((batch, 3, 224, 224), np.float32),)]
        return beside_onnx_runtime(args, str(path), inputs, inputs * 4)

    return case


def fine_tuning(args):
    ids, mask = (x[:, :32].copy() for x in minilm.encode(minilm.load_tokenizer(), sentences(16)))
    model = sg.Chain(trunk=sg.onnx.load(minilm.find(minilm.MODEL)), head=L.Linear(384, 4))
    optimizer = sg.optimizers.AdamW(lr=RATE, weight_decay=0.01).setup(model)
    labels, path = rng.integers(0, 4, len(ids)), args.folder / "batch.npz"
    np.savez(path, ids=ids, mask=mask, labels=labels, W=model.head.W.array, b=model.head.b.array)

    @sg.static_graph
    def step(ids, mask, labels):
        model.cleargrads()
        loss = F.softmax_cross_entropy(model.head(minilm.pooled(model.trunk, ids, mask)), labels)
        loss.backward()
        optimizer.update()
        return loss

    with in_torch(args, "tune", path) as worker:

        def theirs():
            print(file=worker.stdin)
            return [float(word) for word in worker.stdout.readline().split()]

        for _ in range(4):
            np.testing.assert_allclose(float(step(ids, mask, labels)), theirs()[1], 1e-3)
        medians = take_turns(args, lambda: theirs()[0], timed(lambda: step(ids, mask, labels)))
    return medians, sg.stats(step)


CASES = {
    "minilm_1x32": minilm_on(1, 32),
    "minilm_8x128": minilm_on(8, 128),
    "resnet50_1": resnet50_on(1),
    "resnet50_8": resnet50_on(8),
    "sentences_1": stream_of(1),
    "sentences_8": stream_of(8),
    "fine_tuning": fine_tuning,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3.0, help="of timed calls, per engine")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sentences", type=int, default=200, help="that are timed in a stream")
    parser.add_argument("--warm-up", type=int, default=200, help="other sentences, before those")
    parser.add_argument("--torch-python", default=sys.executable, help="with torch, transformers")
    parser.add_argument("--folder", type=Path, help="keeps the exported file between runs")
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    args = parser.parse_args()
    os.environ["STATICGRAPH_NUM_THREADS"] = str(args.threads)
    onnxruntime.disable_telemetry_events()
    print(f"{args.threads} thread(s), onnxruntime {onnxruntime.__version__}")
    print(f"{'case':14}{'rival':>12}{'decorated':>20}{'frozen':>20}")
    with tempfile.TemporaryDirectory() as folder:
        args.folder = args.folder or Path(folder)
        for name in args.cases:
            (theirs, *ours), counts = CASES[name](args)
            times = "".join(f"{own * 1e3:10.2f} ms {theirs / own:5.2f}x" for own in ours)
            print(f"{name:14}{theirs * 1e3:9.2f} ms{times:40}  {counts}", flush=True)


if __name__ == "__main__":
    main()
