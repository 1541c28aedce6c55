"""Stable orders of rows. NaN is larger than any number."""

from __future__ import annotations

from numpy import ndarray


def _is_less(a: float, b: float) -> bool:
    return (a < b) | ((a == a) & (b != b))


def _precedes(a: float, b: float, largest: bool) -> bool:
    return _is_less(b, a) if largest else _is_less(a, b)


def sorted_indices(x: ndarray, largest: bool, order: ndarray, spare: ndarray) -> None:
    """Merge ever longer runs, back and forth between `order` and `spare`."""
    length = x.shape[1]
    for row in range(len(x)):
        keys, source, target = x[row], order[row], spare[row]
        run = 1
        while run < length:  # So that the last merge ends in `order`.
            source, target, run = target, source, 2 * run
        for i in range(length):
            source[i] = i
        run = 1
        while run < length:
            for start in range(0, length, 2 * run):
                middle, end = min(start + run, length), min(start + 2 * run, length)
                left, right = start, middle
                for i in range(start, end):
                    takes_right = left == middle or (
                        right < end and _precedes(keys[source[right]], keys[source[left]], largest)
                    )
                    target[i] = source[right if takes_right else left]
                    left, right = left + (not takes_right), right + takes_right
            source, target, run = target, source, 2 * run


def _is_later(keys: ndarray, i: int, j: int, largest: bool) -> bool:
    if i > j:
        return not _precedes(keys[i], keys[j], largest)
    return _precedes(keys[j], keys[i], largest)


def _sink(heap: ndarray, size: int, place: int, entry: int, keys: ndarray, largest: bool) -> None:
    """Put `entry` at or below `place`, in a heap whose root comes last in the order."""
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _is_later(keys, heap[child + 1], heap[child], largest):
            child += 1
        if not _is_later(keys, heap[child], entry, largest):
            break
        heap[place], place = heap[child], child
    heap[place] = entry


def top_indices(x: ndarray, largest: bool, order: ndarray) -> None:
    """Keep the best so far in a heap, which most elements need only be compared with."""
    count = order.shape[1]
    for row in range(len(x) if count else 0):
        keys, heap = x[row], order[row]
        for place in range(count - 1, -1, -1):
            _sink(heap, count, place, place, keys, largest)
        worst = keys[heap[0]]
        for i in range(count, len(keys)):
            if _precedes(keys[i], worst, largest):
                _sink(heap, count, 0, i, keys, largest)
                worst = keys[heap[0]]
        for size in range(count - 1, 0, -1):
            last, heap[size] = heap[size], heap[0]
            _sink(heap, size, 0, last, keys, largest)
