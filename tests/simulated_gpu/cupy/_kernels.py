"""In place of NVRTC: CuPy's kernels, compiled for the host by g++."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import threading
from pathlib import Path

import cupy
from cupy import _machine

_HOST = Path(__file__).parents[1] / "host"
_WHEEL = Path(cupy.__file__).parent
_FLAGS = "-std=c++17", "-fPIC", "-w", "-fpermissive", "-pipe", f"-I{_WHEEL}/_core/include"
_REWRITES = {
    r"#include <cupy/(complex.cuh|carray.cuh|atomics.cuh|math_constants.h)>": "",
    r"extern __shared__ ([^;]*?)\[\]": r"__shared__ \1[49152]",
    r"(_raw_out\d+\[_ind.get\(\)\]) = (out\d+);": r"store_result(\1, \2);",
    # The C library looks at a subnormal's bits, and so does not take it for 0.
    r"powf\(in0, in1\)": "powf(in0 == 0 ? copysignf(0, in0) : float(in0), in1 == 0 ? 0 : +in1)",
}

_entries, _numbers = [None], {}
_loading = threading.Lock()


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _built(file, *arguments, source=None):
    """Other test processes may be building the same file."""
    if not file.exists():
        draft = file.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        command = ["g++", *_FLAGS, f"-I{file.parent}", f"-I{_HOST}", *arguments, "-o", draft]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        if done.returncode:
            errors = re.findall("error: .*", done.stderr)[:3]
            raise NotImplementedError(f"the simulated GPU cannot compile a kernel: {errors}")
        draft.replace(file)
    return file


@functools.cache
def _folder():
    """It lies beside the wheel, and is named after what every kernel includes."""
    sources = [file.read_text() for file in sorted(_HOST.glob("*.*"))]
    folder = _WHEEL.parent / f"kernels-{_digest(repr([cupy.__version__, _FLAGS, sources]))}"
    folder.mkdir(exist_ok=True)
    _built(folder / "prelude.h.gch", "-xc++-header", _HOST / "prelude.h")
    return folder


@functools.cache
def grid():
    file = _built(_folder() / "grid.so", "-O1", "-shared", _HOST / "grid.cc")
    return ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL)


def _load(source, name):
    for pattern, replacement in _REWRITES.items():
        source = re.sub(pattern, replacement, source)
    if re.search("erfc?inv|erfcx|normcdf|(sin|cos)pi|__noinline__", source):
        source = (_HOST / "maths" / "special.h").read_text() + source
    entry = f'extern "C" void entry(void** parameters) {{ call_kernel({name}, parameters); }}'
    source = "\n".join(['#include "prelude.h"', source, entry])
    options = "-shared", "-nostdlib", "-fno-exceptions", "-xc++", "-"
    grid()  # It defines what the kernel imports.
    library = ctypes.CDLL(str(_built(_folder() / f"{_digest(source)}.so", *options, source=source)))
    return library.entry, "__sync" in source or "__shfl" in source


def find(module, name):
    return _numbers[name]


def run(number, sizes, parameters):
    entry, has_barriers = _entries[number]
    with _machine.lock:
        sizes = (ctypes.c_uint * 6)(*sizes)
        grid().run_cupy_kernel(entry, ctypes.c_void_p(parameters), has_barriers, sizes)


def install():
    class Module(cupy.cuda.function.Module):
        def get_function(self, name):
            with _loading:
                _entries.append(_load(self.source, name))
                _numbers[name] = len(_entries) - 1
                return cupy.cuda.function.Function(self, name)

    def compile_module(source, *_, name_expressions=None, **__):
        module = Module()
        module.source = source
        module._set_mapping({name: name for name in name_expressions or ()})
        return module

    cupy.cuda.compiler._compile_module_with_cache = compile_module
