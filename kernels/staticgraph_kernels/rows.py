"""What every backend shares of the kernels that write rows and find equal indices."""

from __future__ import annotations

from collections.abc import Sequence

from staticgraph_kernels.body import BodyEmitter, clamped_row
from staticgraph_kernels.description import Hash, Put
from staticgraph_kernels.llvm import Function, Index

GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)


def row_to_put(f: Function, kernel: Put, indices: str, number: Index) -> str:
    index = f.load(f.advance(indices, "i8", number), "i8", 1)
    return f.lane(clamped_row(f, index, f.product(kernel.rows)).vector)


def row_copier(
    f: Function, kernel: Put, pointers: Sequence[str], number: Index, row: Index
) -> BodyEmitter:
    """Return the emitter of the copy that takes values `number` to `row`."""
    shape, body = kernel.copy
    dtype = body.stores[0].access.dtype
    moves = zip(f.unflatten(row, kernel.rows), kernel.pitches, strict=True)
    starts = [
        f.advance(pointers[0], dtype, f.affine(moves)),
        f.advance(pointers[1], dtype, f.affine([(number, kernel.source_pitch)])),
    ]
    return BodyEmitter(f, body, starts, range(len(shape)), len(shape))


def emit_insertion(
    f: Function, kernel: Hash, pointers: Sequence[str], number: Index, has_rivals: bool
) -> None:
    """Enter one key by linear probing. Without rivals, keys must come in order."""
    words, keys = pointers

    def key_at(position: Index) -> str:
        return f.let(f"load i64, ptr {f.advance(keys, 'i8', position)}, align 8")

    key, cursor = key_at(number), f.variable("i64")
    mixed = f.let(f"lshr i64 {f.let(f'mul i64 {key}, {GOLDEN_RATIO}')}, 32")
    first = f.let(f"lshr i64 {f.let(f'mul i64 {mixed}, {kernel.slots}')}, 32")
    f.do(f"store i64 {first}, ptr {cursor}")
    with f.forever() as found:
        slot = f.let(f"load i64, ptr {cursor}")
        at = f.advance(words, "i8", slot)
        if has_rivals:
            swap = f.let(f"cmpxchg ptr {at}, i64 -1, i64 {number} monotonic monotonic")
            holder = f.let(f"extractvalue {{ i64, i1 }} {swap}, 0")
        else:
            holder = f.let(f"load i64, ptr {at}, align 8")
        f.leave_if(f.compare("slt", holder, 0), found)
        f.leave_if(f.compare("eq", key_at(holder), key), found)
        after = f.affine([(slot, 1)], 1)
        f.do(f"store i64 {f.choose(f.compare('eq', after, kernel.slots), 0, after)}, ptr {cursor}")
    if has_rivals:
        f.let(f"atomicrmw max ptr {at}, i64 {number} monotonic")
    else:
        f.do(f"store i64 {number}, ptr {at}, align 8")
    place = f.advance(words, "i8", f.affine([(number, 1)], kernel.slots))
    f.do(f"store i64 {slot}, ptr {place}, align 8")
