"""Steps that fuse with nothing: fills, writes of rows, the search for equal indices, attention."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from staticgraph.compiler.schedule import strides
from staticgraph.compiler.schedule.materialize import code
from staticgraph.compiler.schedule.steps import Buffer, Layout, Step, format_grid
from staticgraph.errors import Site
from staticgraph.ir.puts import Put
from staticgraph.ir.sizes import is_symbolic
from staticgraph.ir.spec import INDEX, Spec
from staticgraph.support.arrays import Shape
from staticgraph_kernels import description, normalize
from staticgraph_kernels.description import Access, Body, Store, Term


def _addressed(layout: Layout, operand: int, steps: Shape) -> tuple[tuple[Buffer, int], Access]:
    """A fixed offset goes into the pointer, so that kernels which differ only in it are equal."""
    start, offset = (0, layout.offset) if is_symbolic(layout.offset) else (layout.offset, 0)
    pointer = layout.buffer, start * layout.dtype.itemsize
    return pointer, Access(operand, code(layout.dtype), steps, offset)


def put_step(put: Put, whole: Layout, values: Layout, rows: Layout, site: Site | None) -> Step:
    part = strides.boxed(whole, put.box)
    (extents, row), (pitches, steps) = put.split(part.shape), put.split(part.strides)
    target, store = _addressed(part, 0, steps)
    source, load = _addressed(values, 1, values.strides[1:])
    copy = normalize.loops(
        row, (), Body((Term("load", load.dtype, access=load),), (Store(store, 0),))
    )
    assert isinstance(copy, description.Map)
    kernel = description.Put(rows.shape[0], extents, pitches, values.strides[0], copy)
    operands = target, source, _addressed(rows, 2, ())[0]
    return Step(kernel, operands, (whole.buffer,), "put rows", site)


def fill_step(layout: Layout, value: float) -> Step:
    bits = np.array(value).astype(layout.dtype).tobytes()
    pointer, store = _addressed(layout, 0, layout.strides)
    body = Body((Term("constant", store.dtype, detail=bits),), (Store(store, 0),))
    kernel = normalize.loops(layout.shape, (), body)
    return Step(kernel, (pointer,), (layout.buffer,), f"fill {value:g}", None)


def last_equal_steps(result: Layout, keys: Layout, site: Site | None) -> Iterator[Step]:
    (count,) = keys.shape
    kernel = description.Hash(count, 2 * count + 1)
    words = Buffer(Spec((kernel.slots + count,), INDEX))
    yield fill_step(Layout(words, (kernel.slots,), (1,)), -1)
    yield Step(kernel, ((words, 0), _addressed(keys, 1, ())[0]), (words,), "hash", site)
    pointer, store = _addressed(result, 0, result.strides)
    slot = Term("load", "i8", access=Access(1, "i8", (1,), kernel.slots))
    holder = Term("lookup", "i8", (0,), Access(1, "i8", (0,)), (kernel.slots, 1))
    lookup = normalize.loops((count,), (), Body((slot, holder), (Store(store, 1),)))
    yield Step(lookup, (pointer, (words, 0)), (result.buffer,), "last_equal", site)


def attention_step(
    kernel: description.Attention, inputs: list[Layout], results: list[Layout], site: Site | None
) -> Step:
    """Take a kernel whose accesses have only the numbers of their operands."""
    addressed = [_addressed(x, number, x.strides) for number, x in enumerate(inputs + results)]
    accesses: dict[str, Any] = {x: addressed[getattr(kernel, x).operand][1] for x in kernel.grids()}
    words = ["causal"] * kernel.is_causal + ["attention"] + ["gradient"] * bool(kernel.gradient)
    grid = format_grid((*kernel.batch, kernel.queries, kernel.keys))
    summary = f"{' '.join(words)} {grid} over {kernel.depth}"
    written = tuple(dict.fromkeys(layout.buffer for layout in results))
    return Step(
        kernel._replace(**accesses), tuple([x for x, _ in addressed]), written, summary, site
    )
