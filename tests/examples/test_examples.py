"""Each example runs on a small input, gives eager mode's numbers, and reaches replay."""

import importlib
import itertools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import staticgraph as sg
from staticgraph.devices.device import find_gpus
from staticgraph.serializers.table import collect
from tests.data import samples
from tests.export.running import run as run_onnx
from tests.export.running import session_of

EXAMPLES = Path(__file__).parents[2] / "examples"
# For each example: its options, the one that makes it run longer, and the figure to compare.
RUNS = {
    "mnist": ("--width 16", "--epochs {}", r"test accuracy (\S+)"),
    "mnist_trainer": ("--data . --batch 1", "--epochs {}", r"\n2 +(\S+)"),
    "cifar_resnet": ("--data . --batch 4", "--epochs {}", r"\n1 +(\S+)"),
    "custom_kernel": ("", "--steps {}0", r"loss ([\d.]+)"),
    "ptb_lstm": ("--data . --width 8 --batch 2 --length 3", "--epochs {}", r"validation (\S+)"),
    "save_and_resume": ("", "--epochs {0} --out run{0}", r"\n2 +(\S+)"),
    "session": ("", "--epochs {}", r"validate_loss ([\d.]+)"),
    "transformer_lm": ("--width 8 --depth 1 --length 4", "--steps {}0", r"loss (\S+) bits"),
}


def run(name, options):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](options.split())


@pytest.fixture(autouse=True)
def small_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {**samples.mnist_files(), **samples.cifar_files()}
    for part in "train", "valid", "test":
        files[f"ptb.{part}.txt"] = b"the cat sat on the mat\n" * 6
    for name, contents in files.items():
        Path(name).write_bytes(contents)


@pytest.mark.parametrize("name", RUNS)
def test_example(name, capsys):
    options, length, pattern = RUNS[name]

    def measure(epochs, extra=""):
        sg.seed(0)
        steps = run(name, f"{options} {length.format(epochs)} {extra}")
        figure = float(re.search(pattern, capsys.readouterr().out)[1])
        return figure, steps if isinstance(steps, tuple) else [steps]

    eager, _ = measure(2, "--no-static" + " --out eager" * (name == "save_and_resume"))
    (static, short), (_, long) = measure(2), measure(3)
    assert static == pytest.approx(eager, rel=0.03)
    before, after = ([sg.stats(step) for step in steps] for steps in (short, long))
    assert sum(s.replays for s in after) > sum(s.replays for s in before)
    assert [(s.traces, s.followed, 0) for s in before] == [
        (s.traces, s.followed, s.fallbacks) for s in after
    ]


def test_demo_reaches_its_accuracy(capsys):
    run("mnist", "")
    accuracy, speed = capsys.readouterr().out.splitlines()[-2:]
    assert float(accuracy.removeprefix("test accuracy ")) >= 0.92
    assert speed.startswith("speed-up over eager")


def test_resumed_example_ends_with_the_same_bits():
    for options in "--epochs 2 --out whole", "--epochs 1 --out parts", "--epochs 2 --out parts":
        run("save_and_resume", options)
    with np.load("whole/network.npz") as whole, np.load("parts/network.npz") as parts:
        np.testing.assert_equal(dict(parts), dict(whole))


@pytest.mark.gpu
@pytest.mark.skipif(not find_gpus()[0], reason="needs a GPU")
@pytest.mark.parametrize("name", ["mnist_trainer", "cifar_resnet"])
def test_example_trains_alike_on_a_gpu(name, capsys):
    options, length, pattern = RUNS[name]
    figures = []
    for extra in "--no-static", "--device 0":
        step = run(name, f"{options} {length.format(3)} {extra}")
        figures.append(float(re.search(pattern, capsys.readouterr().out)[1]))
    assert figures[1] == pytest.approx(figures[0], rel=0.03)
    assert sg.stats(step).replays > sg.stats(step).followed


def test_uneven_sentences_teach_more_than_word_counts(capsys):
    run("sentences", "--steps 200 --width 16 --batch 8 --no-static")
    printed = capsys.readouterr().out
    ours, baseline = map(float, re.search(r"perplexity (\S+), against (\S+)", printed).groups())
    assert ours < baseline and int(re.search(r"(\d+) shapes", printed)[1]) > 20


def test_uneven_sentences_train_alike_when_decorated(capsys):
    lines = [f"The {'very ' * count}old cat sat down." for count in range(12)]
    Path("cats.txt").write_text(" ".join(lines))
    figures = []
    for extra in "--no-static", "":
        step = run("sentences", f"--text cats.txt --steps 12 --batch 2 --width 8 {extra}")
        figures.append(re.search(r"(\d+) shapes.*\nperplexity (\S+),", capsys.readouterr().out))
    assert float(figures[1][2]) == pytest.approx(float(figures[0][2]), abs=0.011)
    assert int(figures[1][1]) > 2 and sg.stats(step).traces <= 4 and not sg.stats(step).fallbacks


def test_fine_tuning_trains_only_the_head_resumes_and_exports(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    for part, colour in itertools.product(["train", "val"], ["blue", "red"]):
        Path(part, colour).mkdir(parents=True)
        Image.new("RGB", (40, 30), colour).save(f"{part}/{colour}/0.png")
    net, tensors = importlib.import_module("resnet18").ResNet18(), {}
    names = {"W": "weight", "b": "bias", "gamma": "weight", "beta": "bias"}
    names |= {"avg_mean": "running_mean", "avg_var": "running_var", "N": "num_batches_tracked"}
    for key, array in collect(net).items():
        *links, name = key.split("/")
        tensors[".".join([*links, names[name]])] = array
    save_file(tensors, "random.safetensors")
    source = (EXAMPLES / "fine_tune.py").read_text()
    assert len(source.splitlines()) <= 40

    def fine_tune(epochs):
        """Smaller images and batches, and in eager mode, which is sooner done."""
        small = source.replace("224", "32").replace("236", "34")
        monkeypatch.setattr("sys.argv", ["", ".", "random.safetensors"])
        with sg.using_config("use_static_graph", False):
            exec(small.replace("= 5, 16,", f"= {epochs}, 2,"), found := {})
        return found

    first, second = fine_tune(2), fine_tune(3)
    logs = [found["trainer"].get_extension("LogReport").log for found in (first, second)]
    assert len(logs[1]) == 3 and logs[1][:2] == logs[0]
    before, after = collect(net), collect(second["net"])
    assert [key for key in before if not np.array_equal(before[key], after[key])] == [
        "fc/W",
        "fc/b",
    ]
    assert after["fc/b"].any()
    x = np.stack([image for image, _ in second["valid"]])
    (exported,) = run_onnx(session_of(Path("fine_tuned/model.onnx")), x)
    with sg.using_config("use_static_graph", False):
        np.testing.assert_allclose(exported, second["net"](x), 1e-3, 1e-4)
