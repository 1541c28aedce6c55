"""Turns a function that numba has compiled into object code that stands alone, and caches that.

A kernel is a few lines of LLVM IR, which unpack the launch's table and call numba's function by
its native convention: `i32 (ptr result, ptr exception, arguments...)`, where 0 means success.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import re
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from staticgraph_kernels import system
from staticgraph_kernels.cache import DiskCache, key_for
from staticgraph_kernels.cpu.frame import SYMBOL
from staticgraph_kernels.cpu.host import cpu_model
from staticgraph_kernels.cpu.jit import Compiled, new_machine
from staticgraph_kernels.llvm import Function, module_text

CALLEE = "@@callee@@"
OPTIONS: Any = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

_ALONE, _WITH_RUNTIME = b"A", b"R"
_FREE = "NRT_MemInfo_call_dtor"
_NEVER_FREES = f"define void @{_FREE}(ptr %memory) {{ ret void }}"
_RUNTIME_PREFIXES = ("NRT_", "numba_", "_nrt_")
_OUR_PREFIX = "staticgraph_"
_in_this_process: dict[str, tuple[Compiled, Any]] = {}
"""Code that holds addresses, and what has to stay alive for it."""


class Jitted(NamedTuple):
    """numba's `CompileResult`, and whether another process could use its code."""

    result: Any
    is_portable: bool = True


def call_numba(frame: Function, arguments: list[str]) -> str:
    """Call the compiled function, and return the condition that it raised."""
    slots = [f"ptr {frame.variable('[4 x i64]')}" for _ in range(2)]
    return frame.let(f"icmp sgt i32 {frame.call('i32', CALLEE, *slots, *arguments)}, 0")


@functools.cache
def _versions() -> tuple[Any, ...]:
    """Asking numba itself would import it."""
    spec: Any = importlib.util.find_spec("numba")
    stamp = hashlib.sha256(Path(spec.origin).with_name("_version.py").read_bytes()).hexdigest()
    return stamp, np.__version__, sys.version_info[:2], llvm.get_process_triple(), cpu_model()


def compiled_by_numba(
    identity: Any, jit: Callable[[], Jitted], entry: Callable[[], Function], cache: DiskCache
) -> Compiled:
    """Return the code for `identity`. Only if it is not at hand are `jit` and `entry` called."""
    key = key_for(identity, _versions())
    symbol = f"kernel_{key}"
    if key in _in_this_process:
        return _in_this_process[key][0]
    if (stored := cache.read(key)) is None:
        result, is_portable = jit()
        text = module_text(entry()).replace(SYMBOL, symbol)
        stored = _standing_alone(result, text, symbol) if is_portable else None
        if stored is None:
            callee = f"numba_function_{uuid.uuid4().hex}"
            address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
            llvm.add_symbol(callee, address)
            module = llvm.parse_assembly(text.replace(CALLEE, callee))
            code = Compiled(symbol, _object_code(module, symbol), 1, 0)
            _in_this_process[key] = code, result
            return code
        cache.write(key, stored)
    if stored[:1] == _WITH_RUNTIME:
        _load_runtime()
    return Compiled(symbol, stored[1:], 1, 0)


def external_symbols(text: str) -> set[str]:
    functions = re.findall(r'^declare [^@]*@"?([^"(]+)', text, re.MULTILINE)
    values = re.findall(r'^@"?([^"= ]+)"? = external ', text, re.MULTILINE)
    return {name for name in functions + values if not name.startswith("llvm.")}


def _standing_alone(result: Any, entry: str, symbol: str) -> bytes | None:
    """Return a cache entry, unless the code needs objects that only this process has."""
    text = result.library.get_llvm_str()
    needs = external_symbols(text)
    uses_python = any(name.startswith(("Py", "_Py")) for name in needs)
    if uses_python or result.library.has_dynamic_globals or ".numba.unresolved" in text:
        return None
    # Memory that it has not allocated has no owner, and so is never freed.
    is_alone = not any(name.startswith(_RUNTIME_PREFIXES) for name in needs - {_FREE})
    others = [name for name in needs if not name.startswith(_RUNTIME_PREFIXES)]
    if not all(map(_is_in_every_process, others)):
        return None
    entry = entry.replace(CALLEE, f'"{result.fndesc.llvm_func_name}"')
    module = llvm.parse_assembly(text)
    module.link_in(llvm.parse_assembly(entry + _NEVER_FREES * is_alone))
    return (_ALONE if is_alone else _WITH_RUNTIME) + _object_code(module, symbol)


def _is_in_every_process(name: str) -> bool:
    return name.startswith(_OUR_PREFIX) or system.is_c_function(name)


def _object_code(module: Any, symbol: str) -> bytes:
    """numba numbers its names anew in each process, so all but the kernel's have to be private."""
    machine = new_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol and not value.name.startswith("llvm."):
            value.linkage = "internal"
    module.verify()
    return machine.emit_object(module)


@functools.cache
def _load_runtime() -> None:
    """Code that allocates, or calls numba's C helpers, finds them once numba has been set up."""
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys

    rtsys.initialize(cpu_target.target_context)
