"""The numba backend's generator: Python in place of vector code."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from staticgraph_kernels.cache import DiskCache
from staticgraph_kernels.cpu.frame import PARTS, SYMBOL, Frame
from staticgraph_kernels.cpu.host import Cpu
from staticgraph_kernels.cpu.jit import Compiled, Library
from staticgraph_kernels.cpu.program import Generator
from staticgraph_kernels.description import ceil_div, itemsize
from staticgraph_kernels.llvm import Function
from staticgraph_kernels.numba import product
from staticgraph_kernels.numba.objects import OPTIONS, Jitted, call_numba, compiled_by_numba
from staticgraph_kernels.numba.routines import compiling
from staticgraph_kernels.numba.writing import WRITERS, Source, source_of
from staticgraph_kernels.reach import operands_of
from staticgraph_kernels.snapshot import Snapshot

_LINE = 64


class NumbaGenerator(Generator):
    """A check and a call of MPI are a few scalar instructions, and are left as they are."""

    fixes_sizes = False

    def tabulated(self, kernel: Any) -> tuple[Any, list[Any]]:
        if type(kernel) not in WRITERS:
            return super().tabulated(kernel)
        source, numbers = source_of(kernel)
        return (source, operands_of(kernel)), numbers

    def text(self, form: Any, cpu: Cpu) -> str:
        return form[0].text if type(form) is tuple else f"# {type(form).__name__}\n"

    def compile(self, forms: Sequence[Any], cpu: Cpu) -> dict[Any, Compiled]:
        code = super().compile([form for form in forms if type(form) is not tuple], cpu)
        cache = DiskCache()
        for form in forms:
            if type(form) is tuple:
                code[form] = _compiled(form[0], form[1], cpu, cache)
        return code


def _compiled(source: Source, operands: int, cpu: Cpu, cache: DiskCache) -> Compiled:
    """Scratch memory follows the launch's `operands`."""
    if source.product_dtype:
        _publish_product(source.product_dtype)
    starts = [0]
    for dtype, length in source.scratch:
        starts.append(starts[-1] + ceil_div(length * itemsize(dtype), _LINE) * _LINE)

    def entry() -> Frame:
        frame = Frame()
        pointers = [frame.operand(number) for number, _ in source.operands]
        for start in starts[:-1]:
            offset = frame.affine([(frame.part, starts[-1])], start)
            pointers.append(frame.advance(frame.operand(operands), "u1", offset))
        words = [*[f"%size{i}" for i in range(source.numbers)], frame.part, PARTS]
        call_numba(frame, [f"ptr {x}" for x in pointers] + [f"i64 {x}" for x in words])
        frame.finish()
        return frame

    code = compiled_by_numba((source, operands), lambda: _jitted(source), entry, cache)
    return code._replace(parts=cpu.threads if source.numbers else 1, scratch_bytes=starts[-1])


def _pointer(dtype: str) -> Any:
    import numba

    return numba.types.CPointer(numba.from_dtype(np.dtype(dtype)))


def _jitted(source: Source) -> Jitted:
    import numba

    with compiling():
        from staticgraph_kernels.numba import scalars

        names = {name: getattr(scalars, name) for name in scalars.__all__}
        if dtype := source.product_dtype:
            signature = numba.void(*_product_types(dtype))
            names["add_product"] = numba.types.ExternalFunction(_product_symbol(dtype), signature)
        names["__name__"] = __name__
        exec(compile(source.text, "<staticgraph kernel>", "exec"), names)
        dtypes = [dtype for _, dtype in source.operands] + [dtype for dtype, _ in source.scratch]
        types = (*map(_pointer, dtypes), *[numba.int64] * (source.numbers + 2))
        function = numba.njit(names["kernel"], **OPTIONS)
        function.compile(types)
    return Jitted(function.overloads[types])


def _product_symbol(dtype: str) -> str:
    return f"staticgraph_add_product_{dtype}"


def _product_arguments(dtype: str) -> list[str | None]:
    """Return the dtype that each points to, or None for an integer."""
    return [dtype, "i8", "i8", dtype, None, None, "i8", None, None, None, dtype, dtype, "f8"]


def _product_types(dtype: str) -> tuple[Any, ...]:
    import numba

    return tuple([_pointer(x) if x else numba.int64 for x in _product_arguments(dtype)])


@functools.cache
def _publish_product(dtype: str) -> Library:
    def jit() -> Jitted:
        import numba

        # Sums may be reordered and fused. NaN and infinities are kept.
        options: Any = {**OPTIONS, "fastmath": {"reassoc", "contract"}}
        with compiling():
            function = Snapshot(product.add_product).thawed(lambda f, _: numba.njit(f, **options))
            function.compile(types := _product_types(dtype))
        return Jitted(function.overloads[types])

    def entry() -> Function:
        kinds = enumerate(_product_arguments(dtype))
        arguments = [f"{'ptr' if kind else 'i64'} %argument{i}" for i, kind in kinds]
        function = Function(f"void @{SYMBOL}({', '.join(arguments)}) nounwind")
        call_numba(function, arguments)
        function.do("ret void")
        return function

    code = compiled_by_numba(_product_symbol(dtype), jit, entry, DiskCache())
    library = Library([code])
    llvm.add_symbol(_product_symbol(dtype), library.address(code.symbol))
    return library
