"""Programs with values that pass for others: equal keys, counts, totals and views."""

import enum
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from tests.capture.kit import (
    MAY_FALL_BACK,
    MUST_COMPILE,
    MUST_REPLAY,
    attempt,
    batches,
    calls,
    case,
    snap,
    zeros,
)


@case(MUST_REPLAY)
def keys_become_equal_members_of_an_enum(fw, jit):
    class Key(str, enum.Enum):  # noqa: UP042  (A StrEnum would print as its value.)
        SCALE = "scale"

    table = {"scale": 2.0}
    by_table = jit(lambda x: [x * len(str(key)) for key in table])
    by_keyword = jit(lambda x, **options: [x * len(str(key)) for key in options])

    def both(x):
        return by_table(x), by_keyword(x, **table)

    before = calls(both, 10)
    table[Key.SCALE] = table.pop("scale")
    return before + calls(both, 2)


@case(MUST_REPLAY)
def a_divergence_is_registered_later(fw, jit):
    class Narrow(fw.distributions.Normal):
        pass

    prior = fw.distributions.Normal(zeros(4), zeros(4) + 1)
    divergence = jit(lambda x: fw.kl_divergence(Narrow(x[0], x[1] * x[1] + 1), prior))
    before = calls(divergence, 12)
    fw.register_kl(Narrow, fw.distributions.Normal)(lambda first, second: first.loc * 9)
    return before + calls(divergence, 2)


def by_count(fw, jit, compute):
    """Return what `compute(t, x)` gives as the count goes on from 1 to 8."""

    class Rule(fw.UpdateRule):
        def update_core(self, param):
            pass

    rule, param = Rule(), fw.Parameter(zeros(2))

    @jit
    def step(x):
        rule.update(param)
        return compute(rule.t_operand(), x)

    return [attempt(step, x) for x in batches(8)]


@case(MUST_REPLAY, max_traces=4)
def a_count_outgrows_int64(fw, jit):
    def compute(t, x):
        large = t // 8 * 2**30 + t
        return x * (large * large * large / 1e27)

    return by_count(fw, jit, compute)


@case(MUST_REPLAY, max_traces=4)
def a_count_outgrows_the_dtype_beside_it(fw, jit):
    def compare(t, x):
        return (x > 0).astype(np.uint8) * 100 < t * 32

    def store(t, x):
        narrow = (x > 0).astype(np.int8)
        narrow[...] = t * 16
        return narrow

    return [by_count(fw, jit, compute) for compute in (compare, store)]


@case(MUST_REPLAY)
def columns_of_single_pixels_are_no_view(fw, jit):
    columns, seen = jit(lambda x: fw.functions.im2col(x, 1)), []
    for x in batches(4, (1, 1, 4, 4)):
        y = columns(x)
        x += 1
        seen.append(snap(y))
    return seen


@case(MUST_REPLAY)
def running_totals_round_at_each_step(fw, jit):
    def gain(add, start, dtype):
        @jit
        def total(xs):
            first = np.full_like(xs[0], start)
            return fw.functions.scan(lambda total, x: (add(total, x), None), first, xs)[0] - start

        return [snap(total(abs(xs).astype(dtype) / 8)) for xs in batches(4, (50, 2))]

    return [
        gain(lambda total, x: total + x, 2.0**24, np.float32),
        gain(lambda total, x: total + x + 2.0**24 + -(2.0**24), 0.0, np.float32),
        gain(
            lambda total, x: total + fw.functions.sum(x[None] * x[:, None], 0), 2048.0, np.float16
        ),
        gain(lambda total, x: total + x, 2048.0, np.float16),
    ]


@case(MUST_REPLAY)
def clipping_promotes_its_operands_together(fw, jit):
    @jit
    def clipped(pixels, high):
        return (
            np.clip(pixels, 0.5, high),
            pixels.clip(np.int8(1), high.astype(np.float16)),
            np.clip(pixels > 9, 0, high.astype(np.int8)),
        )

    return calls(lambda x: clipped((abs(x) * 40).astype(np.uint8), abs(x) * 20 + 1))


@case(MUST_REPLAY)
def an_ignored_label_is_beyond_the_dtype(fw, jit):
    @jit
    def scores(x, t):
        return [
            fw.functions.softmax_cross_entropy(x, t, ignore_label=2**31),
            fw.functions.accuracy(x, t, ignore_label=-(2**70)),
            fw.functions.embed_id(t, x, ignore_label=2**32),
        ]

    return calls(lambda x: scores(x, x.argmax(1).astype(np.int32)))


@case(MUST_COMPILE, max_traces=4)
def numpy_tells_scalars_from_arrays(fw, jit):
    functions = [
        lambda x: isinstance(np.clip(x.sum(), 0, 1, out=np.zeros_like(x.sum())), np.ndarray),
        lambda x: np.full_like(x > 0, 2**63),
        lambda x: x + np.ones(4, x.sum()),
    ]
    if np.lib.NumpyVersion(np.__version__) >= "2.4.0":  # Older ones ask a tracer only for `dtype`.
        functions.append(lambda x: x + np.ones(4, x))
    return [[attempt(function, x) for x in batches(4)] for function in map(jit, functions)]


@case(MUST_COMPILE)
def numpy_finds_arrays_in_any_sequence(fw, jit):
    class Pair(NamedTuple):
        first: Any
        second: Any

    class Frames:
        def __init__(self, *frames):
            self.frames = frames

        def __len__(self):
            return len(self.frames)

        def __getitem__(self, index):
            return self.frames[index]

    functions = [
        lambda x: np.vstack(Pair(x, x * 2)),
        lambda x: np.hstack(deque([x, x * 2])),
        lambda x: np.dstack(Frames(x, x * 2)),
        lambda x: np.concatenate(Pair(x, x * 2), axis=None),
        lambda x: np.concatenate({"plain": x, "doubled": x * 2}.values()),
    ]
    return [[attempt(function, x) for x in batches(4)] for function in map(jit, functions)]


@case(MUST_COMPILE)
def a_view_keeps_the_layout_that_its_base_had(fw, jit):
    def of_an_argument(x):
        row = fw.functions.get_item(x, 1)
        x.shape = 4, 6
        return row, row * 2

    def of_a_result(x):
        y = fw.functions.sin(x)
        row = y[1]
        y.array.shape = 4, 6
        return row

    def taken_before_locking(x):
        y = x * 2
        row, turned = y[0], y.T
        y.flags.writeable = False
        row += 1
        turned *= 3
        return y

    def locked_itself(x):
        y = x * 2
        turned = y.T
        turned.flags.writeable = False
        turned *= 3
        return y

    functions = of_an_argument, of_a_result, taken_before_locking, locked_itself
    return [[attempt(function, x) for x in batches(4)] for function in map(jit, functions)]


@case(MUST_COMPILE)
def a_view_outlasts_a_new_line_that_changes_its_base(fw, jit):
    def outcome(usual_calls):
        table, locked = batches(2, seed=3)

        @jit
        def rows(x, is_last):
            row, open_row = fw.functions.get_item(table, 1), fw.functions.get_item(locked, 1)
            if is_last:
                later_row = fw.functions.get_item(table, 2)
                table.shape = 4, 6
                locked.flags.writeable = False
                return row, later_row, row * x, open_row.array.flags.writeable
            return row * x

        x = batches(1)[0]
        return [snap(rows(x, call == usual_calls)) for call in range(usual_calls + 1)]

    return [outcome(usual_calls) for usual_calls in range(1, 4)]


@case(MAY_FALL_BACK)
def determinant_of_a_matrix_with_an_infinity(fw, jit):
    determinant = jit(lambda matrix: fw.functions.det(matrix))
    matrices = batches(19, (4, 4))
    for place, matrix in enumerate(matrices[3:]):
        matrix[divmod(place, 4)] = np.inf
        matrix[place % 3, place % 4 - 1] = 0
    return [snap(determinant(matrix)) for matrix in matrices]


@case(MUST_COMPILE)
def a_view_outlasts_a_known_line_that_may_change_its_base(fw, jit):
    (table,) = batches(1, seed=3)

    @jit
    def rows(x):
        row = fw.functions.get_item(table, 1)
        table.shape = table.shape[::-1]
        return row, row * x.sum()

    return calls(rows, 5)


@case(MUST_REPLAY)
def a_saved_view_outlasts_its_bases_shape(fw, jit):
    w, seen = fw.Parameter(batches(1, (4, 4))[0]), []
    scaled = jit(lambda x: x * w[1])
    for x in map(fw.Variable, batches(6, (4,))):
        y = fw.functions.sum(scaled(x))
        w.array.shape = 2, 8
        seen.append(snap(fw.grad([y], [x], retain_grad=len(seen) == 5)))
        w.array.shape = 4, 4
    return seen
