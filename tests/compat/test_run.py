"""Scripts that import Chainer. Each runs in a process of its own, as `install` is for good."""

import multiprocessing
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def run(tmp_path):
    def run(source, *arguments, flags=(), succeeds=True):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "staticgraph", "run", *flags, script, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert (done.returncode == 0) == succeeds, done.stderr
        return done

    return run


def test_script_has_its_arguments_folder_and_exit_status(run, tmp_path):
    (tmp_path / "neighbour.py").write_text("import chainer")
    source = """
        import sys, neighbour
        print(__name__, neighbour.chainer.__version__, *sys.argv[1:])
        sys.exit(3)
    """
    done = run(source, "--static", "-h", "x", succeeds=False)
    assert (done.returncode, done.stdout) == (3, "__main__ 7.8.1 --static -h x\n")


def test_every_listed_path_imports_and_hides_nothing_of_ours(run):
    run("""
        import importlib, inspect, numpy, staticgraph
        from staticgraph.compat.layout import SUBMODULES, UNDOCUMENTED

        for package, names in SUBMODULES.items():
            for name in names:
                importlib.import_module(".".join(filter(None, ["chainer", package, name])))
        import chainer, chainermn, chainerx, onnx_chainer
        for path in UNDOCUMENTED:
            assert eval(f"chainer.{path}") is not None
        from chainer.functions.connection.convolution_2d import convolution_2d
        from chainer.links.connection import linear
        from chainer.training.updaters.standard_updater import StandardUpdater
        from chainer.optimizers import *

        assert convolution_2d is staticgraph.functions.convolution_2d
        assert linear.Linear is staticgraph.links.Linear and Adam is staticgraph.optimizers.Adam
        assert StandardUpdater is chainer.training.updater.StandardUpdater
        assert chainer.functions.activation.relu.relu is chainer.functions.relu
        assert staticgraph.functions.activation.relu is chainer.functions.relu
        assert chainer.cuda.get_array_module(numpy.ones(1)) is numpy
        assert chainerx.ndarray is staticgraph.x.ndarray
        assert chainermn.create_communicator is staticgraph.distributed.create_communicator
        assert onnx_chainer.export.__wrapped__ is staticgraph.onnx.export
        for ours in staticgraph.functions, staticgraph.links, staticgraph.optimizers:
            theirs = importlib.import_module(ours.__name__.replace("staticgraph", "chainer"))
            assert all(getattr(theirs, name) is getattr(ours, name) for name in ours.__all__)
    """)


def test_names_left_out_are_absent_and_give_advice(run):
    run("""
        import chainer, pytest
        from staticgraph.compat.layout import LEFT_OUT

        for path, advice in LEFT_OUT.items():
            whole = f"chainer.{path}".replace("chainer.onnx", "onnx_chainer")
            package, _, name = whole.rpartition(".")
            with pytest.raises(ImportError) as raised:
                exec(f"from {package} import {name}")
            assert advice in str(raised.value)
            with pytest.raises(AttributeError) as raised:
                exec(f"import {package}; {package}.{name}")
            assert advice in str(raised.value)
        with pytest.raises(AttributeError, match="cupy.ElementwiseKernel"):
            chainer.cuda.elementwise
        with pytest.raises(ModuleNotFoundError):
            import chainer.functions.connection.misspelt
    """)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_workers_import_chainer_too(run, method):
    source = """
        import multiprocessing, sys
        import chainer.training

        def report():
            print(chainer.training.StandardUpdater.static, flush=True)

        if __name__ == "__main__":
            worker = multiprocessing.get_context(sys.argv[1]).Process(target=report)
            worker.start()
            worker.join()
            sys.exit(worker.exitcode)
    """
    assert run(source, method, flags=["--static"]).stdout == "True\n"


@pytest.mark.skipif("forkserver" not in multiprocessing.get_all_start_methods(), reason="no server")
def test_install_wraps_multiprocessing_once_and_keeps_the_preloaded_modules(tmp_path):
    (script := tmp_path / "script.py").write_text(
        textwrap.dedent("""
            import multiprocessing.spawn, sys, staticgraph

            def report():
                print("wave" in sys.modules, flush=True)

            if __name__ == "__main__":
                multiprocessing.set_forkserver_preload(["wave"])
                staticgraph.compat.install()
                wrapped = multiprocessing.spawn.get_preparation_data
                staticgraph.compat.install(static=True)
                assert multiprocessing.spawn.get_preparation_data is wrapped
                worker = multiprocessing.get_context("forkserver").Process(target=report)
                worker.start()
                worker.join()
        """)
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.stdout == "True\n", done.stderr


def test_static_flag_replays_an_unedited_script_with_the_same_result(run):
    source = """
        import chainer, numpy as np

        class Net(chainer.Chain):
            def __init__(self):
                super().__init__(fc=chainer.links.Linear(3, 2))

            def __call__(self, x):
                xp = chainer.backend.get_array_module(x)
                return chainer.functions.activation.relu.relu(self.fc(x + xp.ones(3, "f")))

        np.random.seed(0)
        model = chainer.links.Classifier(Net())
        data = chainer.datasets.TupleDataset(np.eye(3, dtype="f"), np.array([0, 1, 1], "i"))
        optimizer = chainer.optimizers.SGD(0.5).setup(model)
        iterator = chainer.iterators.SerialIterator(data, 3)
        updater = chainer.training.StandardUpdater(iterator, optimizer)
        for _ in range(20):
            updater.update()
        counts = chainer.stats(updater.step) if updater.static else None
        print(model.loss.array, counts.replays - counts.followed if counts else 0)
    """
    eager, static = (run(source, flags=flags).stdout.split() for flags in ([], ["--static"]))
    assert float(static[0]) == pytest.approx(float(eager[0]), rel=1e-4)
    assert (int(eager[1]), int(static[1]) > 10) == (0, True)


OWN_STEP = """
    import chainer, numpy as np, sys
    import chainer.functions as F, chainer.links as L

    class TwoPlayers(chainer.training.StandardUpdater):
        def update_core(self):
            maker, judge = self.get_optimizer("maker"), self.get_optimizer("judge")
            real = self.converter(self.get_iterator("main").next(), self.device)
            fake = maker.target(np.random.randn(len(real), 4).astype("f"))
            on_real, on_fake = judge.target(real), judge.target(F.dropout(fake))
            judge.update(lambda: F.mean(F.softplus(-on_real) + F.softplus(on_fake)))
            maker.update(lambda: F.mean(F.softplus(-on_fake)))

    class Truncated(chainer.training.Updater):
        iteration = epoch_detail = 0

        def get_all_optimizers(self):
            return {"main": recurrent}

        def update(self):
            loss = sum(F.sum(recurrent.target(np.array(batches.next())) ** 2) for _ in range(3))
            recurrent.update(lambda: loss)
            loss.unchain_backward()
            self.iteration += 1

    class Logging(chainer.training.StandardUpdater):
        def update_core(self):
            super().update_core()

    def player(link):
        return chainer.optimizers.MomentumSGD().setup(link)

    np.random.seed(0)
    batches = chainer.iterators.SerialIterator(np.random.rand(64, 6).astype("f"), 8)
    players = {"maker": player(L.Linear(4, 6)), "judge": player(L.Linear(6, 1))}
    recurrent, plain = player(L.LSTM(6, 2)), player(L.Linear(6, 1))
    logging = Logging(batches, plain, loss_func=lambda x: F.sum(plain.target(x) ** 2))
    for updater in TwoPlayers(batches, players), Truncated(), logging:
        chainer.training.Trainer(updater, (8, "iteration"), sys.argv[1]).run()
        for optimizer in updater.get_all_optimizers().values():
            print(*[param.array.sum() for param in optimizer.target.params()])
"""


def test_static_flag_compiles_an_updaters_own_step_and_says_so(run, tmp_path):
    eager, static = (run(OWN_STEP, tmp_path, flags=flags) for flags in ([], ["--static"]))
    expected = [float(word) for word in eager.stdout.split()]
    assert [float(word) for word in static.stdout.split()] == pytest.approx(expected, 1e-4, 1e-5)
    assert not eager.stderr
    assert "TwoPlayers.update_core ran compiled in 7 calls" in static.stderr
    assert "Truncated.update ran compiled in 7 calls" in static.stderr
    assert "Logging:\n  step ran compiled in 8 calls" in static.stderr  # That one replays.


def test_static_flag_says_if_it_met_no_updater(run):
    assert "met no updater" in run("import chainer", flags=["--static"]).stderr


def test_undocumented_names_and_variants(run):
    run("""
        import chainer, chainermn, numpy as np, onnx_chainer
        from chainer.functions.activation.relu import ReLU
        from chainer.functions.pooling.average_pooling_2d import AveragePooling2D
        from chainer.utils.conv_nd import as_tuple
        from chainermn.extensions.checkpoint import create_multi_node_checkpointer
        from chainermn.iterators.multi_node_iterator import create_multi_node_iterator

        x = chainer.Variable(np.float32([[[[-1, 3, 9], [1, 4, 9]]]]))
        (y,) = AveragePooling2D(2).apply(ReLU().apply((x,)))
        assert y.array.tolist() == [[[[2]]]]
        assert (as_tuple(3, 2), as_tuple([1], 1)) == ((3, 3), (1,))
        assert isinstance(y.creator, AveragePooling2D) and not isinstance(y.creator, ReLU)
        (tied,) = chainermn.functions.pseudo_connect(x, y)
        assert tied.shape == y.shape
        model = onnx_chainer.export(lambda x: x * x.array.shape[0], np.ones((2, 3), "f"))
        assert [node.op_type for node in model.graph.node][-1] in ("Mul", "Identity")
        size = onnx_chainer.replace_func.as_funcnode("Size")(lambda x: x.array.size)
        assert size(np.ones(3)) == 3
    """)


def test_a_model_that_chainer_pickled_gives_its_results_and_trains(run):
    source = """
        import chainer, numpy as np, pickle, sys

        with open(sys.argv[1], "rb") as file:
            model, x, expected = pickle.load(file)
        with chainer.using_config("train", False):
            np.testing.assert_allclose(model(x).array, expected.array, 1e-5)
        before = model.copy("copy")
        chainer.optimizers.SGD().setup(model).update(lambda: chainer.functions.sum(model(x)))
        assert (model[0].W.array != before[0].W.array).any() and str(model)
        assert (model.copy("init")[-1].W.array == 1).all()
    """
    run(source, Path(__file__).with_name("model.pickle"))


def test_missing_script_is_named(tmp_path):
    command = [sys.executable, "-m", "staticgraph", "run", tmp_path / "absent.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "no script at" in done.stderr
