"""Code is generated on several threads, outside llvmlite's lock."""

import functools

from staticgraph.compiler.schedule.build import make_schedule
from staticgraph.compiler.targets.cpu.executable import CpuTarget
from staticgraph_kernels.cache import DiskCache
from staticgraph_kernels.cpu import jit
from staticgraph_kernels.cpu.host import current_cpu
from staticgraph_kernels.description import Kernel
from staticgraph_kernels.tabulating import tabulated
from tests.compiler.targets.cpu.test_other_processors import graphs


def test_threads_generate_the_same_code_as_one_thread(tmp_path, monkeypatch):
    steps = [step for graph in graphs() for step in make_schedule(graph, CpuTarget(2)).steps]
    forms = [tabulated(step.work)[0] for step in steps if isinstance(step.work, Kernel)]
    emitters = {form: functools.partial(jit.text_of, form, current_cpu()) for form in forms[::4]}
    codes = []
    for threads in (1, 6):
        monkeypatch.setenv("STATICGRAPH_CACHE_DIR", str(tmp_path / str(threads)))
        codes.append(jit.compiled_all(emitters, DiskCache(), threads))
    assert codes[0] == codes[1] and len(codes[0]) > 20
