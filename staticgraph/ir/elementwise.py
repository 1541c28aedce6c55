"""Elementwise primitives. They broadcast as NumPy does, and never promote a dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from staticgraph.errors import ShapeError
from staticgraph.ir import error_function
from staticgraph.ir.op import Kind, Op, Saves, operation
from staticgraph.ir.spec import BOOL, SCALAR_TYPES, Spec, Value, describe
from staticgraph.support import unpatched
from staticgraph.support.arrays import Array, Shape, array_module

_KIND_NAMES = {"f": "floating-point", "fiu": "numeric", "biu": "boolean or integer"}


def broadcast_shape(name: str, operands: Sequence[Any]) -> Shape:
    shapes = [x.shape for x in operands if type(x) not in SCALAR_TYPES]
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise ShapeError(
                    f"{name} cannot broadcast its operands together.",
                    cause=f"they are {' and '.join(map(describe, operands))}.",
                    fix="reshape one so that, counting from the last axis, sizes are equal or 1.",
                )
    return tuple(result)


def common_dtype(name: str, operands: Sequence[Any], kinds: str = "fiub") -> np.dtype[Any]:
    """Return the one dtype that all operands have. `kinds` lists the NumPy kinds allowed."""
    dtypes = [x.dtype for x in operands if type(x) not in SCALAR_TYPES]
    dtype = dtypes[0]
    if dtypes.count(dtype) != len(dtypes):
        raise ShapeError(
            f"{name} takes operands of one dtype.",
            cause=f"they are {' and '.join(map(describe, operands))}.",
            fix="convert one with array.astype(dtype) or F.cast(x, dtype).",
        )
    if dtype.kind not in kinds:
        raise ShapeError(
            f"{name} takes {_KIND_NAMES.get(kinds, 'real')} values.",
            cause=f"it received {' and '.join(map(describe, operands))}.",
            fix="convert with array.astype(dtype) or F.cast(x, dtype).",
        )
    return dtype


class Elementwise(Op):
    """Unless it says otherwise, one is the NumPy ufunc that has its name."""

    kind = Kind.ELEMENTWISE
    accepts: ClassVar[str] = "fiub"
    costly: ClassVar[bool] = False  # Cheaper to store than to compute twice.

    def infer(self, *operands: Any) -> Spec:
        dtype = common_dtype(self.name, operands, self.accepts)
        return Spec(broadcast_shape(self.name, operands), dtype)

    def reference(self, *arrays: Any) -> Array:
        return getattr(unpatched, self.name)(*arrays)  # CuPy answers NumPy's ufuncs too.


class Transcendental(Elementwise):
    accepts = "f"
    costly = True


class Stepwise(Elementwise):
    """Flat wherever it is continuous, so its gradient is zero."""

    accepts = "fiu"
    saves = Saves.NOTHING

    def vjp(self, wrt: int, gy: Any, y: Any, *operands: Any) -> Value:
        return where(less(gy, gy), gy, 0)


def _is_beyond(number: Any, x: Any) -> bool:
    """Tell whether this is a Python int that the integers in `x` cannot hold."""
    if type(number) is not int or type(x) in SCALAR_TYPES or x.dtype.kind not in "iu":
        return False
    count = 1 << 8 * x.dtype.itemsize
    return not 0 <= number + (count // 2 if x.dtype.kind == "i" else 0) < count


class Comparison(Elementwise):
    differentiable = False

    def __call__(self, *operands: Any) -> Value:
        """NumPy compares with an int of any size. In a graph, an infinity stands for it."""
        a, b = operands
        if _is_beyond(b, a):
            a, b = Cast(np.dtype(np.float32))(a), math.inf if b > 0 else -math.inf
        elif _is_beyond(a, b):
            a, b = math.inf if a > 0 else -math.inf, Cast(np.dtype(np.float32))(b)
        return super().__call__(a, b)

    def infer(self, *operands: Any) -> Spec:
        return Spec(super().infer(*operands).shape, BOOL)


class Bitwise(Elementwise):
    accepts = "biu"
    differentiable = False


@operation
class Add(Elementwise):
    saves = Saves.NOTHING

    def vjp(self, wrt: int, gy: Any, y: Any, a: Any, b: Any) -> Value:
        return gy


@operation
class Subtract(Elementwise):
    accepts = "fiu"
    saves = Saves.NOTHING

    def vjp(self, wrt: int, gy: Any, y: Any, a: Any, b: Any) -> Value:
        return -gy if wrt else gy


@operation
class Multiply(Elementwise):
    def vjp(self, wrt: int, gy: Any, y: Any, a: Any, b: Any) -> Value:
        return gy * (a if wrt else b)


@operation
class Divide(Elementwise):
    accepts = "f"

    def vjp(self, wrt: int, gy: Any, y: Any, a: Any, b: Any) -> Value:
        return -(gy / b) * a / b if wrt else gy / b


def _are_floats_on_a_gpu(*arrays: Any) -> bool:
    return array_module(*arrays) is not np and common_dtype("divmod", arrays).kind == "f"


def _divmod_on_a_gpu(a: Any, b: Any) -> tuple[Array, Array]:
    """CuPy rounds a / b before it takes the floor. NumPy and kernels go by the exact remainder."""
    xp, dtype = array_module(a, b), common_dtype("divmod", (a, b))
    a, b = (xp.asarray(x, dtype).astype(np.promote_types(dtype, "f"), copy=False) for x in (a, b))
    # A subnormal divisor equals 0 there, but `fmod` may go by its bits.
    rest, ratio = xp.where(b == 0, b / b, xp.fmod(a, b)), a / b
    wraps = (rest != 0) & ((b < 0) != (rest < 0))
    quotient = xp.where(b == 0, ratio, xp.copysign(xp.rint((a - rest) / b - wraps), ratio))
    rest = xp.copysign(xp.where(wraps, rest + b, rest), b)
    return quotient.astype(dtype, copy=False), rest.astype(dtype, copy=False)


@operation
class FloorDivide(Stepwise):
    costly = True

    def reference(self, a: Any, b: Any) -> Array:
        return _divmod_on_a_gpu(a, b)[0] if _are_floats_on_a_gpu(a, b) else super().reference(a, b)


@operation
class Remainder(Elementwise):
    accepts = "fiu"
    costly = True

    def reference(self, a: Any, b: Any) -> Array:
        return _divmod_on_a_gpu(a, b)[1] if _are_floats_on_a_gpu(a, b) else super().reference(a, b)

    def vjp(self, wrt: int, gy: Any, y: Any, a: Any, b: Any) -> Value:
        return -gy * floor_divide(a, b) if wrt else gy


@operation
class Power(Elementwise):
    """An exponent of 0.5 gives the square root, which differs from C's `pow` at -0 and -inf."""

    accepts = "fiu"
    costly = True

    def reference(self, a: Any, b: Any) -> Array:
        # NumPy takes the root only for some dtypes and layouts.
        is_half = b == 0.5
        if type(b) in SCALAR_TYPES or b.dtype.kind != "f":
            return unpatched.sqrt(a) if is_half is True else unpatched.power(a, b)
        if array_module(b) is np and not is_half.any():  # Asking a GPU would wait for it.
            return unpatched.power(a, b)
        root = unpatched.sqrt(where.reference(is_half, a, abs(b)))
        return where.reference(is_half, root, unpatched.power(a, b))

    def vjp(self, wrt: int, gy: Any, y: Any, a: Any, b: Any) -> Value:
        if wrt == 0:
            return gy * b * power(a, b - 1)
        log_a = float(unpatched.log(a)) if type(a) in SCALAR_TYPES else log(a)
        return gy * power(a, b) * log_a


@operation
class Maximum(Elementwise):
    def vjp(self, wrt: int, gy: Any, y: Any, a: Any, b: Any) -> Value:
        first = less_equal(b, a)
        return where(first, 0, gy) if wrt else where(first, gy, 0)


@operation
class Minimum(Elementwise):
    def vjp(self, wrt: int, gy: Any, y: Any, a: Any, b: Any) -> Value:
        first = less_equal(a, b)
        return where(first, 0, gy) if wrt else where(first, gy, 0)


@operation
class Negative(Elementwise):
    accepts = "fiu"
    saves = Saves.NOTHING

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return -gy


@operation
class Absolute(Elementwise):
    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * sign(x)


@operation
class Sign(Stepwise):
    pass


@operation
class Floor(Stepwise):
    accepts = "f"


@operation
class Rint(Stepwise):
    accepts = "f"


@operation
class Sqrt(Transcendental):
    saves = Saves.OUTPUT

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy / (y * 2)


@operation
class Exp(Transcendental):
    saves = Saves.OUTPUT

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * y


@operation
class Expm1(Transcendental):
    saves = Saves.OUTPUT

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * (y + 1)


@operation
class Log(Transcendental):
    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy / x


@operation
class Log1p(Transcendental):
    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy / (x + 1)


@operation
class Tanh(Transcendental):
    saves = Saves.OUTPUT

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * (1 - y * y)


@operation
class Sin(Transcendental):
    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * cos(x)


@operation
class Cos(Transcendental):
    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return -gy * sin(x)


@operation
class Arcsin(Transcendental):
    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy / sqrt((1 - x) * (1 + x))


@operation
class Arccos(Transcendental):
    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return -gy / sqrt((1 - x) * (1 + x))


@operation
class Arctan(Transcendental):
    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy / (1 + x * x)


@operation
class Arctan2(Transcendental):
    def vjp(self, wrt: int, gy: Any, y: Any, rise: Any, run: Any) -> Value:
        return gy * (-rise if wrt else run) / (rise * rise + run * run)


@operation
class Erf(Transcendental):
    def reference(self, x: Any) -> Array:
        if array_module(x) is not np:
            from cupyx.scipy.special import erf as device_erf

            return device_erf(x).astype(x.dtype, copy=False)
        return error_function.erf(x)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return gy * exp(-x * x) * (2 / math.sqrt(math.pi))


@operation
class Less(Comparison):
    pass


@operation
class LessEqual(Comparison):
    pass


@operation
class Equal(Comparison):
    pass


@operation
class NotEqual(Comparison):
    pass


@operation
class BitwiseAnd(Bitwise):
    pass


@operation
class BitwiseOr(Bitwise):
    pass


@operation
class BitwiseXor(Bitwise):
    pass


@operation
class Invert(Bitwise):
    pass


@operation
class Where(Elementwise):
    """`a` where the condition holds, otherwise `b`. At most one of them is a Python scalar."""

    def infer(self, condition: Any, a: Any, b: Any) -> Spec:
        if condition.dtype != BOOL:
            raise ShapeError(
                "where takes a boolean condition.",
                cause=f"it received {describe(condition)}.",
                fix="compare first, as in `mask != 0`.",
            )
        return Spec(broadcast_shape(self.name, (condition, a, b)), common_dtype(self.name, (a, b)))

    def scalar_dtype(self, operands: Sequence[Any]) -> np.dtype[Any]:
        return super().scalar_dtype(operands[1:])

    def reference(self, condition: Any, a: Any, b: Any) -> Array:
        dtype = self.scalar_dtype((condition, a, b))
        xp = array_module(condition, a, b)
        return (unpatched if xp is np else xp).where(condition, a, b).astype(dtype, copy=False)

    def vjp(self, wrt: int, gy: Any, y: Any, condition: Any, a: Any, b: Any) -> Value:
        return where(condition, gy, 0) if wrt == 1 else where(condition, 0, gy)


@operation
class Cast(Elementwise):
    dtype: np.dtype[Any]
    saves = Saves.NOTHING

    def settings(self) -> list[Any]:
        """Dtypes that are equal may still be told apart."""
        return [(self.dtype, self.dtype.char, self.dtype.metadata is None)]

    def infer(self, x: Any) -> Spec:
        return Spec(x.shape, self.dtype)

    def reference(self, x: Any) -> Array:
        return x.astype(self.dtype)

    def vjp(self, wrt: int, gy: Any, y: Any, x: Any) -> Value:
        return Cast(x.dtype)(gy)


GOLDEN_GAMMA = 0x9E3779B97F4A7C15


@operation
class Uniform(Elementwise):
    """The number in [0, 1) that SplitMix64 gives for each uint64 counter value."""

    dtype: np.dtype[Any]
    differentiable = False
    costly = True

    def infer(self, counter: Any) -> Spec:
        return Spec(counter.shape, self.dtype)

    def reference(self, counter: Any) -> Array:
        z = counter.reshape(-1)  # 0-d arithmetic would warn about the intended overflow.
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        z ^= z >> np.uint64(31)
        bits = np.finfo(self.dtype).nmant + 1
        top = (z >> np.uint64(64 - bits)).astype(np.int64).astype(self.dtype)
        return (top * 2.0**-bits).reshape(counter.shape)


add, subtract, multiply, divide = Add(), Subtract(), Multiply(), Divide()
floor_divide, remainder, power = FloorDivide(), Remainder(), Power()
maximum, minimum, negative, absolute = Maximum(), Minimum(), Negative(), Absolute()
sign, floor, rint, sqrt = Sign(), Floor(), Rint(), Sqrt()
exp, expm1, log, log1p = Exp(), Expm1(), Log(), Log1p()
tanh, sin, cos, erf = Tanh(), Sin(), Cos(), Erf()
arcsin, arccos, arctan, arctan2 = Arcsin(), Arccos(), Arctan(), Arctan2()
less, less_equal, equal, not_equal = Less(), LessEqual(), Equal(), NotEqual()
bitwise_and, bitwise_or, bitwise_xor, invert = BitwiseAnd(), BitwiseOr(), BitwiseXor(), Invert()
where = Where()
