import re
import subprocess
import sys
import time

import numpy as np
import pytest

from staticgraph.testing import attr
from staticgraph_kernels import system
from staticgraph_kernels.cpu import host

DATA_PARALLEL, MESSAGES, FAILING, EXITING = (
    f"tests/distributed/{name}_job.py"
    for name in ("data_parallel", "messages", "failing", "exiting")
)


def passes(mpiexec, ranks, script, checks, **variables):
    output = mpiexec(ranks, script, *checks.split(), **variables)
    return re.findall(r"passed (\w+)", output) == checks.split()


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_end_with_the_weights_of_one_process(mpiexec, ranks):
    assert passes(mpiexec, ranks, DATA_PARALLEL, "eager compiled ranks_run_in_different_ways")


def test_sums_inside_the_schedule(mpiexec):
    checks = """
        buckets_start_during_backward decorated_chain first_update_broadcasts_different_weights
        gradients_of_any_dtype_or_none sums_are_never_merged_dropped_or_repeated
        a_refused_step_has_not_communicated
    """
    assert passes(mpiexec, 2, DATA_PARALLEL, checks)


def test_sums_inside_the_cuda_plan(mpiexec):
    checks = "compiled sums_are_never_merged_dropped_or_repeated"
    assert passes(mpiexec, 2, DATA_PARALLEL, checks, STATICGRAPH_BACKEND="cuda-host")


@attr.gpu
@pytest.mark.parametrize(("ranks", "name"), [(1, "pure_nccl"), (2, "non_cuda_aware")])
def test_sums_of_arrays_on_one_gpu(mpiexec, ranks, name):
    variables = {"JOB_DEVICE": "0", "JOB_COMMUNICATOR": name}
    assert passes(mpiexec, ranks, DATA_PARALLEL, "eager compiled", **variables)


def test_messages_data_and_extensions(mpiexec):
    checks = """
        collectives gradients_of_collectives a_message_of_constants_and_integers
        a_network_that_branches_and_returns a_recurrent_state_passes_along datasets_and_iterators
        evaluators replicas_share_a_snapshot a_checkpointer_keeps_and_refuses
        sets_of_replicas_resume_exactly sets_refuse_one_old_file communicators_are_freed
        different_models_raise_on_every_rank
    """
    assert passes(mpiexec, 3, MESSAGES, checks)


def test_an_exception_on_one_rank_ends_the_job(mpiexec):
    output = mpiexec(2, FAILING, "out", "exception", fails=True)
    assert time.time() - float(re.search(r"raising at ([\d.]+)", output)[1]) < 5
    assert re.search(r"(?s)Rank 1 failed.*in meet_fault.*the planned failure", output)


@pytest.mark.parametrize(
    ("statement", "said"),
    [
        ("sys.exit(3)", ""),
        ("exit('no data')", "no data"),
        ("raise SystemExit(3)", ""),
        ("leave(3)", ""),
    ],
)
def test_a_failing_exit_on_one_rank_ends_the_job(mpiexec, tmp_path, statement, said):
    output = mpiexec(2, EXITING, "for ever", statement, fails=True)
    assert "Rank 1 failed" in output and said in output
    assert (tmp_path / "gone").exists()  # Its clean-up ran first.


@pytest.mark.parametrize("statement", ["exit_in_vain()", "exit_in_vain(); sys.exit(0)"])
def test_a_rank_may_finish_before_the_others(mpiexec, statement):
    assert mpiexec(2, EXITING, "a while", statement) == "rank 0 finished\n"


def test_a_model_that_changes_on_one_rank_ends_the_job(mpiexec):
    assert "on only 1 of 2 ranks" in mpiexec(2, FAILING, "out", "new layer", fails=True)


def test_a_restart_after_a_kill_ends_as_an_uninterrupted_run(mpiexec, tmp_path):
    mpiexec(2, FAILING, "whole")
    mpiexec(2, FAILING, "broken", "kill", fails=True)
    assert mpiexec(2, FAILING, "broken").count("resumed from 6.") == 2  # Only rank 0 finished 9.
    ends = [np.load(path) for path in tmp_path.glob("*/weights?.npy")]
    assert len(ends) == 4 and len({end.tobytes() for end in ends}) == 1


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_the_model_parallel_example_equals_its_single_process_form(mpiexec):
    split, whole = (losses(mpiexec(n, "examples/model_parallel.py", "--epochs", 2)) for n in (2, 1))
    assert len(split) == 2 and split[1] < split[0] < 1.5
    assert split == pytest.approx(whole, 1e-4)


def test_the_data_parallel_example_learns(mpiexec):
    output = mpiexec(2, "examples/data_parallel_mnist.py", "--epochs", 2)
    assert float(output.split()[-1]) > 0.8


@pytest.mark.parametrize(
    ("sabotage", "advice"),
    [("sys.modules['mpi4py'] = None", r'pip install "\.\[mpi\]"\n.*pip install mpich'),
     ("os.environ['MPI4PY_LIBMPI'] = 'no-such-library'", "no MPI library(?s:.*)install mpich")],
)  # fmt: skip
def test_without_mpi_only_the_communicator_fails(sabotage, advice):
    program = f"""if True:
        import os, sys
        {sabotage}
        import staticgraph.distributed
        print("imported")
        staticgraph.distributed.create_communicator()
    """
    job = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    assert job.stdout == "imported\n" and re.search(advice, job.stderr), job.stderr


def test_ranks_share_only_the_cores_that_they_have_in_common(monkeypatch):
    monkeypatch.setattr(system, "allowed_cores", lambda: set(range(8)))
    monkeypatch.setattr(system, "cpu_quota", lambda: 24)
    monkeypatch.setattr(host, "_sharers", [])
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for others, cores in [([], 8), ([{7}, {8}], 4), ([{8}], 8), ([{8}] * 3, 6), ([{0}] * 9, 1)]:
        host.share_cores(others)
        assert host.usable_cores() == cores
