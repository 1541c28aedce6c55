"""Scripts that import Chainer. Each runs in a process of its own, as `install` is for good."""

import multiprocessing
import subprocess
import sys
import textwrap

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
            assert callable(eval(f"chainer.{path}"))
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
        assert onnx_chainer.export is staticgraph.onnx.export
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


def test_missing_script_is_named(tmp_path):
    command = [sys.executable, "-m", "staticgraph", "run", tmp_path / "absent.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "no script at" in done.stderr
