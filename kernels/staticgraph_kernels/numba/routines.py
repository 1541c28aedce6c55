"""Compiles a `Routine`: a Python function of arrays, with every index checked."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np

from staticgraph_kernels.cache import DiskCache
from staticgraph_kernels.cpu.frame import PARTS, Frame
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.cpu.jit import Compiled
from staticgraph_kernels.description import Routine, itemsize
from staticgraph_kernels.llvm import Index, element_type
from staticgraph_kernels.numba.objects import (
    OPTIONS,
    Jitted,
    call_numba,
    compiled_by_numba,
    external_symbols,
)
from staticgraph_kernels.snapshot import Snapshot, declared_signatures, is_jitted

_KEPT_OPTIONS = ("fastmath", "error_model")


class DoesNotCompile(Exception):
    """numba has refused a function. `file` is None if it has not said where."""

    def __init__(self, cause: str, file: str | None = None, line: int = 0) -> None:
        super().__init__(cause)
        self.cause, self.file, self.line = cause, file, line


def compile_routine(form: Routine, cpu: Cpu) -> Compiled:
    """`form` is tabulated, so one piece of code serves all sizes."""
    jit, entry = functools.partial(_jitted, form), functools.partial(_entry, form)
    code = compiled_by_numba((form.source, form.operands), jit, entry, DiskCache())
    return code._replace(parts=cpu.threads if form.is_split else 1)


def _entry(form: Routine) -> Frame:
    """Give the function this part's rows, with zeros in its results."""
    frame, arguments = Frame(), list[str]()
    for number, (dtype, shape, is_result, is_split) in enumerate(form.operands):
        start, size = frame.operand(number), itemsize(dtype)
        if not shape and not is_result:
            scalar = frame.let(
                f"load {element_type('u1' if dtype == 'b1' else dtype)}, ptr {start}"
            )
            arguments.append(f"{element_type('u1' if dtype == 'b1' else dtype)} {scalar}")
            continue
        extents: list[Index] = list(shape)
        steps = [frame.product([size, *extents[axis + 1 :]]) for axis in range(len(extents))]
        if is_split:
            first, end = frame.share(frame.part, PARTS, extents[0])
            extents[0] = frame.minus(end, first)
            frame.return_if(frame.compare("eq", extents[0], 0), "i32 0")
            start = frame.advance(start, "u1", frame.product([first, steps[0]]))
        count = frame.product(extents)
        if is_result:
            length = frame.product([count, size])
            frame.call(
                "void", "llvm.memset.p0.i64", f"ptr {start}", "i8 0", f"i64 {length}", "i1 0"
            )
        # numba's array: an owner, a Python object, two sizes, the data, the shape and the strides.
        arguments += "ptr null", "ptr null", f"i64 {count}", f"i64 {size}", f"ptr {start}"
        arguments += [f"i64 {word}" for word in (*extents, *steps)]
    with frame.when(call_numba(frame, arguments)):
        frame.do(f"store atomic i8 1, ptr {frame.operand(len(form.operands))} monotonic, align 1")
    frame.finish()
    return frame


def _types(form: Routine) -> tuple[Any, ...]:
    import numba

    found = []
    for dtype, shape, is_result, _ in form.operands:
        element = numba.from_dtype(np.dtype(dtype))
        array = numba.types.Array(element, len(shape), "C", readonly=not is_result)
        found.append(array if shape or is_result else element)
    return tuple(found)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Keep numba's own settings from switching off the compiler, or the checks of indices."""
    from numba.core import compiler_lock, config

    with compiler_lock.global_compiler_lock:
        config.reload_config()
        before = config.BOUNDSCHECK, config.DISABLE_JIT  # type: ignore[attr-defined]
        try:
            config.BOUNDSCHECK, config.DISABLE_JIT = None, 0  # type: ignore[attr-defined]
            yield
        finally:
            config.BOUNDSCHECK, config.DISABLE_JIT = before  # type: ignore[attr-defined]


@contextlib.contextmanager
def _compiling_with_checks() -> Iterator[None]:
    from staticgraph_kernels.numba.checks import all_checks

    with compiling(), all_checks():
        yield


def _is_overloaded(function: Any, typing: Any) -> bool:
    """Tell whether numba compiles other code in its place. `register_jitable` names the same."""
    try:
        templates = typing.resolve_value_type(function).templates
    except ValueError:
        return False
    choosers = [getattr(x, "_overload_func", None) for x in templates]
    return not all("register_jitable" in getattr(x, "__qualname__", "") for x in choosers)


def _dispatcher(source: Snapshot, **options: Any) -> tuple[Any, bool]:
    """Return the function as numba's, and whether all that it calls is in the snapshot.

    Helpers are compiled again, even if they are numba's already: those check no indices, and have
    the globals of their first call.
    """
    import numba
    from numba.core.registry import cpu_target

    typing, declared, overloads = cpu_target.typing_context, list[Any](), []
    typing.refresh()

    def jit(copy: FunctionType, original: Any) -> Any:
        own = {}
        if is_jitted(original):
            own = {k: v for k, v in original.targetoptions.items() if k in _KEPT_OPTIONS}
            own["locals"] = original.locals
        elif _is_overloaded(original, typing):
            overloads.append(original)
            return original
        made = numba.njit(copy, boundscheck=True, **options | own)
        declared.extend(
            [made, x] for x in is_jitted(original) and declared_signatures(original) or ()
        )
        return made

    dispatcher = source.thawed(jit)
    for helper, signature in reversed(declared):
        helper.compile(signature)
    for helper, _ in declared:
        helper.disable_compile()
    return dispatcher, not overloads


def _jitted(form: Routine) -> Jitted:
    import numba

    with _compiling_with_checks():
        try:
            dispatcher, is_whole = _dispatcher(form.source, **OPTIONS)
            dispatcher.compile(types := _types(form))
        except (numba.core.errors.NumbaError, numba.core.errors.UnsupportedBytecodeError) as error:
            raise _refusal(error) from error
    result = dispatcher.overloads[types]
    if result.signature.return_type != numba.types.none:
        raise DoesNotCompile("it returns a value, where it should write into its last arguments")
    if any("random_state" in name for name in external_symbols(result.library.get_llvm_str())):
        raise DoesNotCompile("it draws random numbers, which have to be among its inputs")
    return Jitted(result, is_whole and form.source.is_portable)


def _refusal(error: Exception) -> DoesNotCompile:
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    lines = [x.strip() for x in text.splitlines() if x.strip() and "Failed in nopython" not in x]
    cause = " ".join(lines[: 2 if lines[0].endswith(":") else 1]).rstrip(".")
    if "readonly" in cause and "setitem" in cause:
        cause = "it writes to an input, or to a global array"
    # The first place that is named is the innermost.
    places = re.findall(r'(?:File "|at )([^"\n]+?)(?:", line | \()(\d+)', text)
    places = [place for place in places if "/numba/" not in place[0]]
    return DoesNotCompile(cause, *[(file, int(line)) for file, line in places][0] if places else ())


@functools.lru_cache(maxsize=16)
def callable_from_python(source: Snapshot) -> Any:
    """Return the function in a form that raises its exceptions, where a kernel only sets a flag."""
    with _compiling_with_checks():
        return _dispatcher(source, error_model="numpy")[0]


def raise_failure(form: Routine, arrays: list[np.ndarray]) -> None:
    """Run again what has failed, so as to raise what it did."""
    arguments = []
    for array, operand in zip(arrays, form.operands, strict=True):
        view = np.zeros_like(array) if operand.is_result else array.view()
        view.flags.writeable = operand.is_result
        arguments.append(view if view.shape or operand.is_result else view[()])
    dispatcher = callable_from_python(form.source)
    with _compiling_with_checks():
        dispatcher.compile(_types(form))
    dispatcher(*arguments)
