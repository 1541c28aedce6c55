"""Time data-parallel resnet8 on 1 and 2 ranks of one thread, against PyTorch's DDP over gloo.

Each rank keeps a batch of 32, so efficiency is one process's step time over two ranks'. PyTorch
runs in the interpreter that RACE_PEERS_PYTHON names, and is left out if that is unset.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.race.tuned import workloads as wl
from benchmarks.race.tuned.workloads import CHECKED_STEPS, TOLERANCE

WORK = wl.Workload("resnet8", "public")
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
SMALL, LARGE = 4, 4 << 20  # Bytes, for latency and for bandwidth.
TIME_LIMIT = 600
NAMES = {
    "staticgraph": "staticgraph",
    "torch-eager": "PyTorch DDP",
    "torch-compile": "PyTorch DDP with `torch.compile`",
}


def measure(step, rank, ranks, steps):
    """Return the first losses and the mean time, which counts every wait for the other rank."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
    batches = itertools.cycle(WORK.batches()[rank::ranks])
    losses = [step(*next(batches)) for _ in range(CHECKED_STEPS + 5)]
    start = time.perf_counter()
    for _ in range(steps):
        step(*next(batches))
    return {"step": (time.perf_counter() - start) / steps, "losses": losses[:CHECKED_STEPS]}


def run_staticgraph(output, steps):
    import staticgraph as sg
    from benchmarks.race.tuned import in_chainer

    comm = sg.distributed.create_communicator()
    model, weights = in_chainer.make_model(sg, WORK, decorate=False), WORK.weights()
    for name, param in model.namedparams():
        param.array[...] = weights[name[1:]]
    optimizer = sg.optimizers.MomentumSGD(wl.SGD_LR, wl.MOMENTUM).setup(model)
    optimizer.add_hook(sg.optimizer_hooks.WeightDecay(wl.WEIGHT_DECAY))
    if comm.size > 1:
        optimizer = sg.distributed.create_multi_node_optimizer(optimizer, comm)

    @sg.static_graph
    def train(x, t):
        model.cleargrads()
        loss = sg.functions.softmax_cross_entropy(model(x), t)
        loss.backward()
        optimizer.update()
        return loss

    result = measure(lambda x, t: train(x, t).item(), comm.rank, comm.size, steps)
    for name, size in ("small", SMALL), ("large", LARGE):
        message, times = np.zeros(size // 4, np.float32), []
        for _ in range(50):
            start = time.perf_counter()
            comm.allreduce(message)
            times.append(time.perf_counter() - start)
        result[name] = statistics.median(times)
    if comm.rank == 0:
        Path(output).write_text(json.dumps(result))


def run_torch(output, steps, engine, rank, ranks, store):
    import torch

    from benchmarks.race.tuned import in_torch

    torch.set_flush_denormal(True)
    params, stats = in_torch.convert(WORK, WORK.weights(), set())
    names, loss_of = list(params), in_torch.make_loss(WORK, set())

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(params.values())

        def forward(self, x, t):
            return loss_of({name: self.weights[i] for i, name in enumerate(names)}, stats, x, t)

    model = Model()
    optimizer = torch.optim.SGD(
        model.parameters(), wl.SGD_LR, wl.MOMENTUM, weight_decay=wl.WEIGHT_DECAY, fused=True
    )
    if ranks > 1:
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if engine == "torch-compile":
        model = torch.compile(model, dynamic=False)

    def step(x, t):
        optimizer.zero_grad()
        loss = model(torch.from_numpy(x), torch.from_numpy(t))
        loss.backward()
        optimizer.step()
        return loss.item()

    result = measure(step, rank, ranks, steps) | {"version": torch.__version__}
    if rank == 0:
        Path(output).write_text(json.dumps(result))
    if ranks > 1:
        torch.distributed.barrier()
        os._exit(0)  # Freeing the model and its gloo threads can deadlock.


def launch(engine, ranks, steps, cache):
    """Run one job, and return what its rank 0 measured."""
    threads = ("OMP", "OPENBLAS", "MKL", "STATICGRAPH")
    env = os.environ | {f"{library}_NUM_THREADS": "1" for library in threads}
    env |= {"TORCHINDUCTOR_CACHE_DIR": cache, "STATICGRAPH_CACHE_DIR": cache}
    env.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # As in the race: glibc must not unmap large temporaries on every step.
    env |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "result")

        def worker(python, *job):
            job = json.dumps([str(output), steps, *job])
            return [python, "-m", __spec__.name, "--worker", job]

        if engine == "staticgraph":
            mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
            commands = [[mpiexec, "-n", str(ranks), *worker(sys.executable)]]
        else:
            python, store = os.environ["RACE_PEERS_PYTHON"], f"{folder}/store"
            commands = [worker(python, engine, rank, ranks, store) for rank in range(ranks)]
        jobs = [subprocess.Popen(command, env=env) for command in commands]
        try:
            if any(job.wait(TIME_LIMIT) for job in jobs):
                sys.exit(f"{engine} failed on {ranks} ranks")
        finally:
            for job in jobs:
                job.terminate()
        return json.loads(output.read_text())


def report(results, rounds, steps):
    from staticgraph_kernels.cpu.host import cpu_model

    def median(engine, ranks, key="step"):
        return statistics.median(result[key] for result in results[engine, ranks])

    engines = list(dict.fromkeys(engine for engine, _ in results))
    peer = "".join(f", PyTorch {results[e, 1][0]['version']}" for e in engines[1:2])
    lines = [
        f"On {os.cpu_count()} cores ({cpu_model()[0]}){peer}; "
        f"the median of {rounds} runs of {steps} steps.",
        "",
        "| | 1 process | 2 ranks | Efficiency |",
        "|---|---|---|---|",
    ]
    for engine in engines:
        one, two = median(engine, 1), median(engine, 2)
        times = f"{one * 1e3:.2f} ms | {two * 1e3:.2f} ms"
        lines.append(f"| {NAMES[engine]} | {times} | {one / two:.0%} |")

    small, large = (median("staticgraph", 2, key) for key in ("small", "large"))
    lines += [
        "",
        f"Between those two ranks, summing {SMALL} bytes took {small * 1e6:.0f} µs and "
        f"{LARGE >> 20} MiB {large * 1e3:.2f} ms.",
    ]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engines", nargs="+", choices=list(NAMES)[1:], default=list(NAMES)[1:])
    parser.add_argument("--update-docs", action="store_true", help=f"put the result in {PAGE.name}")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return (run_torch if args.worker[2:] else run_staticgraph)(*args.worker)

    engines = ["staticgraph", *(args.engines if "RACE_PEERS_PYTHON" in os.environ else ())]
    results = {job: [] for job in itertools.product(engines, (1, 2))}
    with tempfile.TemporaryDirectory() as cache:
        for _, (engine, ranks) in itertools.product(range(args.rounds), results):
            results[engine, ranks].append(result := launch(engine, ranks, args.steps, cache))
            ours = results["staticgraph", ranks][0]["losses"]
            np.testing.assert_allclose(result["losses"], ours, TOLERANCE, err_msg=engine)
    print(text := report(results, args.rounds, args.steps))
    if args.update_docs:
        figures = re.compile(r"(?s)(?<=<!-- scaling -->\n).*?(?=\n<!-- end -->)")
        PAGE.write_text(figures.sub(lambda _: f"\n{text}\n", PAGE.read_text()))


if __name__ == "__main__":
    main()
