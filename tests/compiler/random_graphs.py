"""Random programs over all primitives, and their comparison with the interpreter."""

import math
from collections import Counter, defaultdict

import numpy as np

from staticgraph.compiler import compile_family
from staticgraph.errors import InvalidType
from staticgraph.ir import Graph, Kind, Node, Spec, elementwise, interpret, ops, verify
from staticgraph.ir.boxes import box_shape
from staticgraph.ir.families import Unsupported, generalize, numbers_of, split_op
from staticgraph.ir.graph import ancestry
from staticgraph.ir.movement import Assemble, Slice
from staticgraph.ir.puts import Put, last_equal
from staticgraph.ir.sources import Input

SIZES = [0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5, 7, 8, 13, 16, 17, 31, 37, 64, 67, 131, 257]
DTYPES = (
    ["f4"] * 10 + ["f8"] * 4 + ["i4", "i4", "i8", "b1", "f2", "i1", "i2", "u1", "u2", "u4", "u8"]
)
LARGEST = 60_000

EXACT = {
    "fiub": ["add", "multiply", "maximum", "minimum", "less", "less_equal", "equal", "not_equal"],
    "fiu": ["subtract", "add", "multiply", "floor_divide", "remainder"],
    "biu": ["bitwise_and", "bitwise_or", "bitwise_xor"],
    "f": ["divide", "add", "multiply", "subtract"],
}
EXACT_UNARY = {"fiu": ["negative", "absolute", "sign"], "f": ["floor", "rint"], "biu": ["invert"]}
SMOOTH = ["tanh", "sin", "cos", "erf", "exp", "expm1", "log", "log1p", "sqrt"]


class RandomProgram:
    """Rounding must not be amplified, or a difference would prove nothing.

    So results that round differently in kernels (sums, products, transcendentals) are marked
    inexact, and never reach a comparison, a division or another step-like operation.

    Many axes take one of `sizes`, if those are given. A program that is made `like` another takes
    its decisions, so the two differ in little but sizes. It may then be ill formed, and raise.
    `puts` adds writes to part of an array, which no export holds.
    """

    def __init__(self, seed, steps=14, sizes=(), like=None, puts=False):
        self.rng, self.sizes = np.random.default_rng(seed), sizes
        self.data = np.random.default_rng([*np.ravel(seed), *sizes]) if sizes else self.rng
        self.decisions, self.given = [], like and iter(like.decisions)
        self.inputs, self.arrays, self.values, self.inexact = [], [], [], set()
        self.revised = {}
        self.special = self.rng.random() < 0.25
        self.new_input(self.shape(), self.pick(DTYPES))
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        makers += [self.make_binary] * 3 + [self.make_reduction, self.make_contraction]
        makers += [self.some_puts] * 3 * puts + [self.repeats] * puts
        for _ in range(self.rng.integers(1, steps)):
            x = self.values[-min(len(self.values), self.rng.geometric(0.5))]
            self.note(self.pick(makers)(x))
        outputs = [self.values[-1], *(self.pick(self.values) for _ in range(self.rng.integers(3)))]
        writes = []
        for target in self.inputs:
            fitting = self.having(lambda value, target=target: value.spec == target.spec)
            if target in self.revised:
                writes.append((target, self.revised[target]))
            elif fitting and self.rng.random() < 0.4:
                writes.append((target, self.pick(fitting)))
        checks = [node for node in ancestry(self.values) if node.op.kind is Kind.CHECK]
        self.graph = Graph(tuple(self.inputs), tuple(outputs), tuple(writes), tuple(checks))

    def note(self, y):
        if y is not None and self.decide(y.size <= LARGEST):
            if not self.inexact.isdisjoint(ancestry([y])):
                self.inexact.add(y)
            self.values.append(y)
        return y

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def decide(self, outcome):
        """Whatever depends on sizes, and steers the making of the program, goes through here."""
        self.decisions.append(next(self.given) if self.given else outcome)
        return self.decisions[-1]

    def having(self, test):
        return [value for value in self.values if self.decide(test(value))]

    def size(self, options=SIZES):
        return self.pick(self.sizes if self.sizes and self.rng.random() < 0.6 else options)

    def shape(self):
        while True:
            shape = tuple(self.size() for _ in range(self.rng.integers(5)))
            if self.decide(math.prod(shape) <= LARGEST):
                return shape

    def new_input(self, shape, dtype, bounds=(-9, 10)):
        dtype = np.dtype(dtype)
        if math.prod(shape) > 10 * LARGEST:
            raise ValueError("an input is too large")
        if dtype.kind == "f":
            array = np.asarray(self.data.normal(size=shape)).astype(dtype)
            if self.special and array.size:
                special = [np.nan, np.inf, -np.inf, 0][self.data.integers(4)]
                array.flat[self.data.integers(array.size)] = special
        else:
            array = np.asarray(self.data.integers(*bounds, size=shape))
            array = np.asarray(array > 0 if dtype.kind == "b" else array.astype(dtype))
        self.inputs.append(Node(Input(Spec(tuple(shape), dtype))))
        self.arrays.append(array)
        self.values.append(self.inputs[-1])
        return self.inputs[-1]

    def partner(self, x):
        """An operand that broadcasts with `x`: an earlier value, a scalar or a new input."""
        earlier = self.having(
            lambda v: (
                v.dtype == x.dtype
                and v.ndim <= x.ndim
                and all(a in (1, b) for a, b in zip(v.shape[::-1], x.shape[::-1], strict=False))
            )
        )
        chance = self.rng.random()
        if chance < 0.5 and earlier:
            return self.pick(earlier)
        if chance < 0.65:
            return ops.full((), self.pick([0, 1, 2, 3]), x)
        shape = [size if self.rng.random() < 0.7 else 1 for size in x.shape]
        return self.new_input(shape[self.rng.integers(2) :], x.dtype)

    def named(self, table, x):
        return self.pick(
            [n for kinds, names in table.items() if x.dtype.kind in kinds for n in names]
        )

    def rounded(self, y):
        if y.dtype.kind == "f":
            self.inexact.add(y)
        return y

    def make_binary(self, x):
        other, name = self.partner(x), self.named(EXACT, x)
        if {x, other} & self.inexact:
            name = self.pick(["add", "subtract", "multiply", "maximum", "minimum"])
        elif x.dtype.kind == "f" and name == "divide":  # The sign of a zero is not promised.
            other = ops.absolute(other)
        elif x.dtype.kind == "f" and name in ("floor_divide", "remainder"):
            x, other = x + 0.25, ops.absolute(other)
            return getattr(elementwise, name)(x, other)
        pair = (x, other) if name == "divide" or self.rng.random() < 0.5 else (other, x)
        return getattr(elementwise, name)(*pair)

    def make_unary(self, x):
        return None if x in self.inexact else getattr(elementwise, self.named(EXACT_UNARY, x))(x)

    def make_smooth(self, x):
        if x.dtype.kind != "f" or x.dtype == "f2":
            return None
        name = self.pick(SMOOTH)
        if name in ("exp", "expm1"):
            x = ops.minimum(x, 2)
        elif name in ("log", "log1p", "sqrt") and x in self.inexact:
            x = ops.absolute(x) + 1
        return self.rounded(getattr(ops, name)(x))

    def make_power(self, x):
        if x.dtype.kind == "b" or x.dtype == "f2" or x in self.inexact:
            return None
        if x.dtype.kind != "f":
            return x ** self.pick([0, 2, 3, 5])
        return self.rounded((ops.absolute(x) + 1) ** self.pick([0, 1, 2, 3, -1, -2, 0.5, 1.7]))

    def make_where(self, x):
        return ops.where(self.new_input(x.shape[self.rng.integers(2) :], "b1"), x, self.partner(x))

    def make_cast(self, x):
        dtype = np.dtype(self.pick(DTYPES))
        if x in self.inexact:
            return None
        if x.dtype.kind == "f" and dtype.kind in "iu":  # Out of range, NumPy's result is undefined.
            x = ops.where(ops.less(ops.absolute(x), 100), ops.absolute(x), 1)
        return ops.cast(x, dtype)

    def make_reduction(self, x):
        axes = [axis for axis in range(x.ndim) if self.rng.random() < 0.5]
        reduce = self.pick([ops.sum, ops.sum, ops.max, ops.min, ops.prod])
        count = self.decide(math.prod(x.shape[axis] for axis in axes))
        if reduce in (ops.max, ops.min):
            return reduce(x, axes, self.rng.random() < 0.7) if count else None
        if x.dtype == "f2" or (reduce is ops.prod and count > 8):
            return None
        return self.rounded(reduce(x, axes, self.rng.random() < 0.7))

    def make_normalization(self, x):
        if (
            x.dtype.kind != "f"
            or x.dtype == "f2"
            or not x.ndim
            or x in self.inexact
            or not self.decide(x.size)
        ):
            return None
        axis = int(self.rng.integers(x.ndim))
        e = ops.exp(x - ops.max(x, axis, keepdims=True))
        return self.rounded(e / ops.sum(e, axis, keepdims=True))

    def make_argmax(self, x):
        if x.ndim and self.decide(x.size) and x not in self.inexact:
            return self.pick([ops.argmax, ops.argmin])(x, int(self.rng.integers(x.ndim)))
        return None

    def make_contraction(self, x):
        if x.dtype.kind == "b" or x.dtype == "f2" or x.ndim > 5:
            return None
        left = "abcde"[: x.ndim]
        roles = {axis: self.pick("rrssb") for axis in left}
        sizes = dict(zip(left, x.shape, strict=True))
        sizes |= {axis: self.size() for axis in "xy"[: self.pick([0, 1, 1, 1, 2])]}
        right = self.rng.permutation([axis for axis in sizes if roles.get(axis) != "r"]).tolist()
        result = self.rng.permutation([axis for axis in sizes if roles.get(axis) != "s"]).tolist()
        largest = max(math.prod(sizes[a] for a in letters) for letters in (right, result))
        if self.decide(largest > LARGEST):
            return None
        other = self.new_input([sizes[axis] for axis in right], x.dtype)
        right, result = "".join(right), "".join(result)
        if self.rng.random() < 0.5:
            return self.rounded(ops.contract(f"{left},{right}->{result}", x, other))
        return self.rounded(ops.contract(f"{right},{left}->{result}", other, x))

    def make_unrolled_loop(self, x):
        """Products that share a weight, and a sum of products: what the batching passes take."""
        if (
            x.dtype.kind != "f"
            or x.dtype == "f2"
            or x.ndim != 3
            or not 0 < (count := self.decide(x.shape[0])) < 14
        ):
            return None
        weight = self.new_input((self.size(), x.shape[2]), x.dtype)
        rows = [ops.reshape(ops.slice_axis(x, 0, t, t + 1), x.shape[1:]) for t in range(count)]
        hidden = [ops.contract("mk,nk->mn", row, weight) for row in rows]
        if self.rng.random() < 0.5:
            return self.rounded(ops.concat(hidden[::-1], 0))
        terms = [ops.contract("mn,mk->nk", h, row) for h, row in zip(hidden, rows, strict=True)]
        return self.rounded(sum(terms[1:], terms[0]))

    def make_transpose(self, x):
        return ops.transpose(x, self.rng.permutation(x.ndim).tolist())

    def make_reshape(self, x):
        if self.sizes:  # Regroup the axes, and halve one that has been even.
            factors = [
                f for n in x.shape for f in ((2, n // 2) if self.decide(n % 2 == 0) else (n,))
            ]
            shape = [1] * self.rng.integers(1, 5)
            for factor in factors:
                shape[self.rng.integers(len(shape))] *= factor
            return ops.reshape(x, shape)
        shape, left = [], x.size
        for _ in range(self.rng.integers(4) if left else 0):
            shape.append(self.pick([d for d in range(1, 70) if left % d == 0]))
            left //= shape[-1]
        return ops.reshape(x, self.rng.permutation([*shape, left]).tolist())

    def make_broadcast(self, x):
        grown = [
            self.size([1, 3, 17]) if self.decide(size == 1) else size for size in (1, *x.shape)
        ]
        return ops.broadcast_to(x, grown) if x.ndim < 4 else None

    def box(self, shape):
        cuts = [slice(None), slice(None), slice(1, None), slice(None, -1), slice(None, None, -1)]
        cuts += [slice(None, None, 2), slice(1, None, 3), slice(-2, None, -2), slice(2, 3)]
        return tuple(range(size)[self.pick(cuts)] for size in shape)

    def make_slice(self, x):
        return Slice(self.box(x.shape))(x)

    def make_slice_gradients(self, x):
        if x.dtype.kind == "b":
            return None
        boxes = [self.box(x.shape) for _ in range(2)]
        return Assemble(x.shape, (boxes[0],))(Slice(boxes[0])(x)) + Assemble(x.shape, (boxes[1],))(
            Slice(boxes[1])(x + x)
        )

    def make_windows(self, x):
        rank = int(self.rng.integers(1, 3))
        if x.ndim < rank or x.ndim > 4 or self.decide(min(x.shape[-rank:]) < 5):
            return None
        sizes = [tuple(self.rng.integers(1, top, rank).tolist()) for top in (4, 4, 3)]
        return ops.windows(x, *sizes)

    def make_pad(self, x):
        widths = [tuple(self.rng.integers(0, 3, 2).tolist()) for _ in x.shape]
        return ops.pad(x, widths, self.pick([0.0, 1.0]))

    def make_concat(self, x):
        alike = self.having(lambda v: v.spec == x.spec)
        parts = [self.pick(alike) for _ in range(self.rng.integers(1, 5))]
        if self.rng.random() < 0.3:
            return ops.concat([ops.reshape(part, (*x.shape, 1)) for part in parts], -1)
        return ops.concat(parts, int(self.rng.integers(x.ndim))) if x.ndim else None

    def make_take(self, x):
        if not x.ndim or not self.decide(x.shape[0]):
            return None
        shape = [self.size(SIZES[:14]) for _ in range(self.rng.integers(3))]
        indices = self.new_input(shape, self.pick(["i4", "i8"]), (-x.shape[0], x.shape[0]))
        checked = self.rng.random() < 0.7
        return ops.take(x, ops.wrap_indices(indices, x.shape[0]) if checked else indices * 1000)

    def make_scatter(self, x):
        if x.dtype.kind == "b" or x.dtype == "f2":
            return None
        indices = self.new_input(x.shape[: self.rng.integers(3)], "i4")
        return self.rounded(ops.scatter_add(x, indices, self.size(SIZES[1:])))

    def some_puts(self, x):
        """A few in a row, with reads in between. They mostly revise an input, which they write."""
        start = x = self.pick(self.inputs) if self.rng.random() < 0.6 else x
        for _ in range(self.rng.integers(1, 4)):
            if self.rng.random() < 0.5:
                self.note(self.pick([self.make_slice, self.make_binary, self.make_take])(x))
            shaped = self.make_reshape(x) if self.rng.random() < 0.2 else x
            x = self.note(ops.reshape(self.put_into(shaped), x.shape))
        if start in self.inputs and self.rng.random() < 0.8:
            self.revised[start] = x
        return x

    def put_into(self, x):
        box = self.box(x.shape)
        put = Put(box, tuple(self.rng.permutation(x.ndim).tolist()[: self.pick([0, 0, 1, 1, 2])]))
        extents, row = put.split(box_shape(box))
        if not put.axes or self.decide(0 in extents):
            old = self.note(Slice(box)(x))
            values = self.pick([self.partner(old), old + old, self.mirrored(old)])
            return Put(box)(x, ops.broadcast_to(values, old.shape))
        limit, count = math.prod(extents), self.size(SIZES[:21])
        rows = self.new_input((count,), "i8", (-limit, limit))
        rows = ops.wrap_indices(rows, limit) if self.rng.random() < 0.7 else rows
        old = ops.transpose(Slice(box)(x), [*put.axes, *put.other_axes])
        old = self.note(ops.take(ops.reshape(old, (limit, *row)), rows))
        values = self.partner(old)
        values = ops.maximum(old, values) if self.rng.random() < 0.4 else values
        return put(x, ops.broadcast_to(values, old.shape), rows)

    def mirrored(self, x):
        return ops.slice_axis(x, 0, None, None, -1) if x.ndim else x

    def repeats(self, x):
        if x.dtype.kind not in "iu" or x in self.inexact:
            return None
        return last_equal(ops.cast(ops.reshape(x, (x.size,)), "i8"))

    def make_ramp(self, x):
        return ops.cast(ops.iota(x, int(self.rng.integers(x.ndim))), x.dtype) if x.ndim else None

    def make_random(self, x):
        if x.dtype.kind not in "iu":
            return None
        return elementwise.Uniform(np.dtype(self.pick(["f2", "f4", "f8"])))(ops.cast(x, "u8"))


def strided(array, rng):
    """The same values, sometimes laid out backwards or with gaps."""
    if array.ndim == 0 or rng.random() < 0.8:
        return array.copy()
    return np.repeat(array[::-1], 2, axis=-1)[::-1, ...][..., ::2]


def check_program(seed, compile_graph, puts=True):
    program = RandomProgram(seed, puts=puts)
    check_run(program, compile_graph(program.graph), seed)


def check_run(program, executable, seed):
    graph, scale = program.graph, {}

    def note_scale(node, value):
        size = np.abs(value[np.isfinite(value)].astype("f8")).max(initial=1)
        inherited = [scale.get(source, 1) for source in node.inputs]
        multiplies = node.op.kind is Kind.CONTRACTION or node.op.name == "multiply"
        scale[node] = max([size, math.prod(inherited) if multiplies else 1, *inherited])

    wanted_state = [array.copy() for array in program.arrays]
    with np.errstate(all="ignore"):
        for node, array in zip(graph.inputs, program.arrays, strict=True):
            note_scale(node, array)
        wanted = interpret(graph, wanted_state, note_scale)
    state = [strided(array, program.rng) for array in program.arrays]
    got = executable(state)
    nodes = [*graph.outputs, *(dict(graph.writes).get(node, node) for node in graph.inputs)]
    for node, actual, expected in zip(nodes, got + state, wanted + wanted_state, strict=True):
        message = f"seed {seed}\n{graph}\n{executable}"
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), message
        if node in program.inexact:
            tolerance = 200 * np.finfo(node.dtype).eps * scale[node]
            np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=message)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=message)


CHANGING_SIZES = [0, 1, 1, 2, 3, 4, 6, 7, 8, 9, 15, 16, 17, 23, 31, 32, 33, 40, 65, 131, 300]


def programs_of_changing_sizes(seed, count):
    """Yield one program at many sizes, some of them equal. Skip those that it cannot take."""
    model, rng = RandomProgram(seed, sizes=(6, 19, 11), puts=True), np.random.default_rng(seed)
    for _ in range(4 * count):
        sizes = rng.choice(CHANGING_SIZES, 3)
        sizes = rng.choice(sizes, 3) if rng.random() < 0.25 else sizes
        try:
            program = RandomProgram(seed, sizes=sizes.tolist(), like=model, puts=True)
            verify(program.graph)
        except (InvalidType, ValueError, IndexError, OverflowError):
            continue
        if max(node.size for node in program.graph.nodes) <= 10 * LARGEST:
            yield program
            if not (count := count - 1):
                return


def structure_of(graph):
    number = {node: index for index, node in enumerate(graph.nodes)}.__getitem__
    ends = (graph.inputs, graph.outputs, graph.effects, *graph.writes)
    return (
        *((split_op(node.op)[0], *map(number, node.inputs)) for node in graph.nodes),
        *(tuple(map(number, nodes)) for nodes in ends),
    )


def check_family(seed, calls=10):
    """Run a program at changing sizes as a decorated call would. Count how each call ran."""
    examples, compiled, counts = defaultdict(list), {}, Counter()
    for program in programs_of_changing_sizes(seed, calls):
        key, numbers = structure_of(program.graph), numbers_of(program.graph)
        family, code = compiled.get(key, (None, None))
        way = "bound"
        if family is None or family.match(numbers) is None:
            if not examples[key]:
                examples[key].append(numbers)
                continue
            try:
                family, way = generalize(program.graph, examples[key]), "compiled"
            except Unsupported:
                counts["refused"] += 1
                continue
            examples[key].append(numbers)
            compiled[key] = family, (code := compile_family(family))
        sizes = family.match(numbers)
        check_run(program, code.bind(sizes), f"{seed} at {sizes} of\n{family.graph}")
        counts[way] += 1
    return counts
