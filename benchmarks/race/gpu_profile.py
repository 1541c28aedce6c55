"""Where a workload's step spends its time on a GPU, and how well its tiles were chosen."""

import argparse
import contextlib
import gc
import itertools
import json
import multiprocessing
import time

import numpy as np

from benchmarks.race import on_gpu
from benchmarks.race.tuned import workloads as wl
from benchmarks.race.worker import run_for
from staticgraph.compiler.schedule.build import make_schedule
from staticgraph.compiler.target import Target
from staticgraph.compiler.targets.cuda import tasks as cuda_tasks
from staticgraph.compiler.targets.cuda.executable import CudaExecutable
from staticgraph_kernels.cuda import launch, tiling
from staticgraph_kernels.description import Contract

REPEATS = 20
STAMPS = []
PHASES = (
    "guards",
    "binding",
    "host's part",
    "submitting",
    "checking indices",
    "effects",
    "reading",
)


def stamp():
    STAMPS.append(time.perf_counter())


def stamp_round(owner, name, before, after):
    function = getattr(owner, name)

    def stamped(*arguments):
        before and stamp()
        result = function(*arguments)
        after and stamp()
        return result

    setattr(owner, name, stamped)


def microseconds(queue, recording):
    """The time on the device, when one recording follows another without a gap."""
    import cupy

    start, end, times = cupy.cuda.Event(), cupy.cuda.Event(), []
    for _ in range(3):
        queue.submit(recording, False)
        start.record()
        for _ in range(3):
            queue.submit(recording, False)
        end.record()
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end) * 1e3 / 3)
    return min(times)


def warmed_up(name):
    w = wl.Workload(name, "public")
    start, send, read = on_gpu.build_staticgraph(w, {"step"})

    def step(*batch):
        STAMPS.clear()
        stamp()
        result = start(*batch)
        stamp()
        read(result)
        stamp()
        return np.diff(STAMPS)

    batches = itertools.cycle([tuple(map(send, batch)) for batch in w.batches()])
    run_for(step, batches, 0, 20)
    found = [x for x in gc.get_objects() if type(x) is CudaExecutable]
    return step, batches, max(found, key=lambda x: x.graph.inputs[0].serial)


def profile(name, turn):
    """Each launch is timed by repeating it, so its operands are in the cache, as most are."""
    step, batches, executable = warmed_up(name)
    program = executable.code.program
    queue, recordings, known = program._queue, [], {}
    for wave in program.waves:
        for tasks in (wave, *([task] for task in wave if len(wave) > 1)):
            program._guards_placed = 0
            command = program._command(tasks)
            if command[0] not in known:
                known[command[0]] = queue.record([command] * REPEATS)
            recordings.append((tasks is wave, tasks, command[0]))
    with turn:
        stamp_round(executable, "_bind", True, True)
        stamp_round(queue, "submit", True, True)
        stamp_round(program, "run", False, True)
        phases = np.median([step(*next(batches)) for _ in range(300)], 0) * 1e6
        del queue.submit
        graph = sum(microseconds(queue, recording) for recording, _ in program._stretches)
        times = {key: microseconds(queue, value) / REPEATS for key, value in known.items()}
    lines = [
        f"{name}: graph {graph:.1f} us in {len(program.waves)} launches; on the host "
        + ", ".join(f"{phase} {spent:.1f}" for phase, spent in zip(PHASES, phases, strict=True))
    ]
    for is_wave, tasks, key in recordings:
        what = str(tasks[0]) if len(tasks) == 1 else f"{len(tasks)} kernels"
        lines.append(f"{'' if is_wave else ' ' * 6}{times[key]:6.1f} {what[:200]}")
    return "\n".join(lines)


def contractions(name, turn):
    steps = make_schedule(warmed_up(name)[2].code.split.device, Target()).steps
    return list({step.work: step for step in steps if isinstance(step.work, Contract)}.values())


def try_tiles(job, turn):
    """Time one contraction in each of the tiles that the estimate ranks highest."""
    import cupy

    from staticgraph_kernels.cuda.driver import driver_for

    (step, count), device = job, driver_for(0)
    matrices, memory, rows = tiling.as_matrices(step.work), {}, []
    queue = device.queue(0, np.zeros(256, np.uint8), 0)
    tiles = tiling.possible_tiles(matrices, device.gpu)
    for tile in sorted(tiles, key=lambda t: tiling.estimated_cycles(matrices, t, device.gpu))[
        :count
    ]:
        commands = []
        for task in cuda_tasks.tiled(step, tile):
            for buffer, _ in task.step.operands:
                if buffer not in memory:
                    with turn:
                        memory[buffer] = cupy.asarray(
                            np.random.random(buffer.spec.shape), buffer.spec.dtype
                        )
            words = [memory[buffer].data.ptr + at for buffer, at in task.step.operands]
            operands = tuple(launch.Operand(False, min(word & -word, 16)) for word in words)
            part = launch.Part(task.step.work, operands, task.tile)
            commands.append(launch.Launch((part,), (queue.call_address, *words)))
        rows.append((tile, queue.record(commands * REPEATS)))
    with turn:
        times = [(tile, microseconds(queue, recording) / REPEATS) for tile, recording in rows]
    return {"kernel": step.summary, "matrices": matrices, "times": times}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=wl.NAMES, default=wl.NAMES)
    parser.add_argument("--tiles", type=int, default=0, help="try so many for each contraction")
    parser.add_argument("--json", metavar="FILE", help="save the times of the tiles")
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        turn = stack.enter_context(context.Manager()).Lock()
        pool = stack.enter_context(context.Pool(None if args.tiles else len(args.workloads)))

        def each(function, jobs):
            return pool.starmap(function, zip(jobs, itertools.repeat(turn)), 1)

        if not args.tiles:
            print(*each(profile, args.workloads), sep="\n\n")
            return
        steps = itertools.chain(*each(contractions, args.workloads))
        results = each(try_tiles, [(step, args.tiles) for step in steps])
    for result in results:
        chosen, best = result["times"][0], min(result["times"], key=lambda pair: pair[1])
        described = (f"{tuple(tile)} {spent:.1f} us" for tile, spent in (chosen, best))
        print(result["kernel"][:50].ljust(50), "chosen {}, best {}".format(*described))
    if args.json:
        with open(args.json, "w") as file:
            json.dump(results, file)


if __name__ == "__main__":
    main()
