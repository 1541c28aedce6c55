"""The two ways to run CUDA kernels: compiled for the host, and on a GPU."""

import os

import numpy as np

from staticgraph.compiler import compile_graph
from staticgraph.ir import trace

IS_SIMULATED = "simulated_gpu" in os.environ.get("PYTHONPATH", "")


def to_host(array):
    return array if isinstance(array, np.ndarray | np.generic) else array.get()


class Backend:
    def __init__(self, xp):
        self.xp = xp
        self.device = -1 if xp is np else 0

    def send(self, array):
        """Keep the strides. An array with no axes stays on the host, as hyperparameters do."""
        if self.xp is np or not array.ndim:
            return array
        if array.flags.c_contiguous:
            return self.xp.array(array)
        return self.xp.repeat(self.xp.array(array[::-1]), 2, axis=-1)[::-1, ...][..., ::2]

    def compile(self, graph):
        """Return a function of host arrays, whose copies on the device the graph runs on."""
        return _ThroughDevice(self, graph)

    def compiled(self, function, *arrays):
        return self.compile(trace(function, *arrays))

    def run(self, function, *arrays):
        return self.compiled(function, *arrays)(arrays)


class _ThroughDevice:
    def __init__(self, backend, graph):
        self.backend, self.graph, self.executable = backend, graph, None

    def __call__(self, arrays):
        sent = list(map(self.backend.send, arrays))
        self.executable = self.executable or compile_graph(self.graph, sent)
        outputs = self.executable(sent)
        for array, copy in zip(arrays, sent, strict=True):
            if copy is not array:
                array[...] = to_host(copy)
        return list(map(to_host, outputs))

    def __str__(self):
        return str(self.executable)
