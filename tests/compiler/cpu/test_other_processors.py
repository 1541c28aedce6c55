"""Code for processors that the tests may not be running on must at least assemble."""

import llvmlite.binding as llvm
import pytest

from staticgraph.compiler.schedule.build import make_schedule
from staticgraph_kernels.cpu import frame, jit, native
from staticgraph_kernels.cpu.host import Target
from staticgraph_kernels.description import Kernel
from tests.compiler.random_graphs import RandomProgram

C_LIBRARY = {name + suffix for name in ("pow", "fmod", "sin", "cos", "erf") for suffix in ("", "f")}
C_LIBRARY |= {"memset", "memcpy", "bzero", "sched_yield", "clock_gettime"}


@pytest.mark.parametrize(
    ("triple", "cpu", "vector_bytes", "registers"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 16, 32),
        ("arm64-apple-darwin", "apple-m1", 16, 32),
        ("x86_64-unknown-linux-gnu", "haswell", 32, 16),
    ],
)
def test_kernels_assemble_and_call_only_the_c_library(
    triple, cpu, vector_bytes, registers, monkeypatch
):
    for module in (frame, native):
        monkeypatch.setattr(module, "is_x86", lambda: triple.startswith("x86"))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu)
    monkeypatch.setattr(jit, "_machine", lambda: machine)
    target = Target(vector_bytes, registers, 1 << 20, threads=2)
    steps = [
        step for seed in range(40) for step in make_schedule(RandomProgram(seed).graph, 2).steps
    ]
    sources = [jit.source_of(step.work, target) for step in steps if isinstance(step.work, Kernel)]
    sources.append(native.emit_runtime(native.ArrayFields.of_this_interpreter()))
    called = set()
    for source in sources:
        assembly = machine.emit_assembly(jit.optimized(source.text.replace(frame.SYMBOL, "kernel")))
        called |= {line.split()[1] for line in assembly.splitlines() if line.split()[:1] == ["bl"]}
    ours = ("tile", "Py", "share", "run", "accept", "staticgraph")
    assert {
        name.lstrip("_") for name in called if not name.lstrip("_").startswith(ours)
    } <= C_LIBRARY
