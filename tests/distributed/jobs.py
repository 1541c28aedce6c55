"""What the jobs' scripts share. They run under mpiexec, and check their own results."""

import sys

import numpy as np

import staticgraph as sg


def weights(model):
    return np.concatenate([sg.cuda.to_cpu(p.array).ravel() for p in model.params()])


def assert_close(got, expected):
    np.testing.assert_allclose(sg.cuda.to_cpu(sg.as_array(got)), sg.as_array(expected), 2e-4, 2e-6)


def assert_identical_on_all_ranks(comm, array):
    assert len({each.tobytes() for each in comm.allgather(array)}) == 1


def run_named(comm, namespace):
    """Run the functions that the command line names, and say so."""
    for name in sys.argv[1:]:
        namespace[name]()
        comm.allgather(None)
        if comm.rank == 0:
            print(f"passed {name}", flush=True)
