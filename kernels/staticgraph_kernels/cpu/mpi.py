"""The kernels that call MPI. All that belongs to one process comes in a table, so they cache."""

from __future__ import annotations

from staticgraph_kernels.cpu.frame import Frame, KernelText
from staticgraph_kernels.description import Allreduce
from staticgraph_kernels.llvm import module_text

MPI_HANDLES = ("MPI_Iallreduce", "MPI_Wait", "MPI_Abort", "comm", "sum", "f4", "f8", "i4", "i8")


def emit_allreduce(kernel: Allreduce) -> KernelText:
    assert kernel.handles == len(MPI_HANDLES)
    frame = Frame()
    result, source, table, request = map(frame.operand, range(4))

    def word(name: str, type_: str = "i64") -> str:
        return frame.let(f"load {type_}, ptr {frame.advance(table, 'i8', MPI_HANDLES.index(name))}")

    def call(function: str, *arguments: str) -> str:
        return frame.let(f"call i32 {word(function, 'ptr')}({', '.join(arguments)})")

    # A handle is an int in MPICH and a pointer in Open MPI; either way it travels in a register.
    if kernel.waits:
        error = call("MPI_Wait", f"ptr {request}", f"ptr {frame.variable('[16 x i64]')}")
    else:
        handles = [f"i64 {word(name)}" for name in (kernel.dtype, "sum", "comm")]
        buffers = f"ptr {source}", f"ptr {result}", f"i32 {kernel.elements}"
        error = call("MPI_Iallreduce", *buffers, *handles, f"ptr {request}")
    # Merely stopping would have the run repeated, out of step with the other ranks.
    with frame.when(frame.let(f"icmp ne i32 {error}, 0")):
        call("MPI_Abort", f"i64 {word('comm')}", "i32 1")
    frame.do("ret i32 0")
    return KernelText(module_text(frame))
