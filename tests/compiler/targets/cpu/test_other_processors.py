"""Code for processors that the tests may not be running on must at least assemble."""

import re

import llvmlite.binding as llvm
import pytest

from staticgraph.compiler.schedule.build import make_schedule
from staticgraph.compiler.targets.cpu.executable import CpuTarget
from staticgraph.ir.families import generalize, numbers_of
from staticgraph_kernels.cpu import frame, jit, native
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.description import Kernel
from staticgraph_kernels.tabulating import tabulated
from tests.compiler.random_graphs import RandomProgram, programs_of_changing_sizes, structure_of

C_LIBRARY = {name + suffix for name in ("pow", "fmod", "sin", "cos", "erf") for suffix in ("", "f")}
C_LIBRARY |= {"memset", "memcpy", "bzero", "__chkstk", native.YIELD}
# A call, or the loading of a far function's address on x86 or on macOS.
CALL = re.compile(r"(?:\sbl\s+_?|\scallq\s+|\smovabsq\s+\$|\sadrp\s+x\d+, _)([A-Za-z_]\w+)")


def graphs():
    yield from (RandomProgram(seed).graph for seed in range(40))
    for seed in range(25):
        first, *others = (program.graph for program in programs_of_changing_sizes(seed, 3))
        alike = [graph for graph in others if structure_of(graph) == structure_of(first)]
        yield generalize(first, map(numbers_of, alike)).graph


@pytest.mark.parametrize(
    ("triple", "cpu", "vector_bytes", "registers"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 16, 32),
        ("arm64-apple-darwin", "apple-m1", 16, 32),
        ("x86_64-pc-windows-msvc-elf", "haswell", 32, 16),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", 64, 32),
    ],
)
def test_kernels_assemble_and_call_only_the_c_library(
    triple, cpu, vector_bytes, registers, monkeypatch
):
    monkeypatch.setattr(native, "is_x86", lambda: triple.startswith("x86"))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    relocation = "static" if native.is_x86() else "default"
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, reloc=relocation)
    target = Cpu(vector_bytes, registers, 1 << 20, threads=2)
    steps = [step for graph in graphs() for step in make_schedule(graph, CpuTarget(2)).steps]
    kernels = {tabulated(step.work)[0] for step in steps if isinstance(step.work, Kernel)}
    sources = [jit.text_of(kernel, target) for kernel in kernels]
    sources.append(native.emit_runtime(native.ArrayFields.of_this_interpreter()))
    subroutines = {name: text for x in sources for name, text in x.subroutines.items()}
    sources += map(frame.KernelText, subroutines.values())
    called = set()
    for source in sources:
        module = jit.optimized(source.text.replace(frame.SYMBOL, "kernel"), machine)
        defined = {function.name for function in module.functions if not function.is_declaration}
        called |= set(CALL.findall(machine.emit_assembly(module))) - defined
    assert {native.YIELD, "PyThread_acquire_lock"} <= called
    # Apple's names have an underscore in front, which `CALL` cannot tell from a name's own.
    known = C_LIBRARY | {*native.PYTHON_SYMBOLS, *subroutines}
    assert {name.lstrip("_") for name in called} <= {name.lstrip("_") for name in known}
