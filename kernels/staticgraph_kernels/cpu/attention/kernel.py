"""Shares out the matrices, in pieces, and takes each piece a block of queries at a time."""

from __future__ import annotations

from staticgraph_kernels.cpu.attention.block import Block
from staticgraph_kernels.cpu.attention.matrices import Matrices, is_wild
from staticgraph_kernels.cpu.attention.task import Task
from staticgraph_kernels.cpu.frame import PARTS, Frame, KernelText
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.description import Attention
from staticgraph_kernels.llvm import (
    module_text,
)
from staticgraph_kernels.tabulating import open_numbers


def emit_attention(kernel: Attention, cpu: Cpu) -> KernelText:
    frame, grid = Frame(), [*kernel.batch, kernel.pieces]
    matrices = Matrices(frame, kernel.dtype, kernel.panel, cpu)
    parts = PARTS if open_numbers(kernel) else kernel.slots
    with frame.loop(*frame.share(frame.part, parts, frame.product(grid))) as task:
        head = frame.divide(task, kernel.pieces)[0]
        _emit_task(Task(frame, kernel, matrices, head, frame.unflatten(task, grid)))
    frame.finish()
    return KernelText(
        module_text(frame),
        kernel.slots,
        subroutines=matrices.call.texts,
    )


def _emit_task(task: Task) -> None:
    f, kernel, matrices, keys = task.f, task.kernel, task.matrices, task.kernel.keys
    widths = {"key": kernel.depth, "key_again": kernel.depth, "value": kernel.features}
    wild = [is_wild(task.numbers[x]).any() for x in ("scale", "gain") if x in task.numbers]
    for name, width in widths.items():
        if getattr(kernel, name):
            wild.append(matrices.pack(task.given(name), keys, width, task.own(name, width)))
    widths = {"key_gradient": kernel.depth, "value_gradient": kernel.features}
    sums = {name: width for name, width in widths.items() if getattr(kernel, name)}
    for name, width in sums.items():
        matrices.zero(task.own(name, width), 0, keys)
    blocks = f.divide_up(kernel.queries, kernel.block)
    with f.loop(*f.share(task.indices[-1], kernel.pieces, blocks)) as turn:
        # From both ends by turns, so that under a causal mask all pieces cost the same.
        half, is_odd = f.divide(turn, 2)
        number = f.choose(f.compare("eq", is_odd, 0), half, f.affine([(half, -1), (blocks, 1)], -1))
        Block(task, f.product([number, kernel.block]), wild).emit()
    for name, width in sums.items():
        matrices.unpack(task.own(name, width), keys, width, task.given(name))
