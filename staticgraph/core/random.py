"""Random numbers that eager mode and every backend draw alike.

The generator is SplitMix64: the n-th number is a hash of `start + n * gamma`, so its whole state
is one integer, and any element can be computed on its own.
"""

from __future__ import annotations

import hashlib
import math
import operator
from typing import Any

import numpy as np

from staticgraph.core.recording import slot
from staticgraph.ir import ops
from staticgraph.ir.elementwise import GOLDEN_GAMMA, Uniform, add, multiply
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import assign, keep_python, lift
from staticgraph.ir.sources import Iota
from staticgraph.ir.spec import Value
from staticgraph.support.arrays import Shape, working_on

_COUNTER = np.dtype(np.uint64)


class Generator:
    """The process's stream of random numbers."""

    def __init__(self) -> None:
        self.counter = np.zeros((), _COUNTER)  # Schedules hold this array: change it in place.
        self.started = False

    def start(self, entropy: bytes) -> None:
        digest = hashlib.blake2b(entropy, digest_size=8).digest()
        first = np.array(int.from_bytes(digest, "little"), _COUNTER)
        if self.started:
            assign(self.position(), first)
        else:  # Nothing has been drawn, so no recorded operation is waiting for the old value.
            keep_python(Obstacle.CHANGES, "the seed")
            self.counter[...] = first
            self.started = True

    def position(self) -> Any:
        """Return the counter. Unseeded, it starts from NumPy's state without advancing that."""
        if not self.started:
            state: Any = np.random.get_state(legacy=False)["state"]  # type: ignore[call-overload]
            self.start(repr({key: np.asarray(v).tolist() for key, v in state.items()}).encode())
        return self.counter if slot.recorder is None else slot.recorder.lift(self.counter, False)

    @property
    def state(self) -> tuple[Value, bool]:
        """A copy of the counter, and whether it has started. Assign it to repeat what followed."""
        return lift(self.position() if self.started else self.counter).copy(), self.started

    @state.setter
    def state(self, state: tuple[Value, bool]) -> None:
        counter, self.started = state
        assign(self.counter, counter)


generator = Generator()


def seed(value: int) -> None:
    """Restart the numbers behind dropout and sampling. Initializers and iterators use NumPy's."""
    generator.start(str(operator.index(value)).encode())


def uniform(shape: Shape, dtype: Any, like: Value) -> Value:
    """Return an array of numbers in [0, 1) on the device of `like`, an array or a Variable."""
    size, counter = math.prod(shape), generator.position()
    steps = ops.reshape(Iota(size, _COUNTER)(getattr(like, "_data", like)), shape)
    with np.errstate(over="ignore"):
        numbers = Uniform(np.dtype(dtype))(add(multiply(steps, GOLDEN_GAMMA), counter))
        assign(counter, add(counter, size * GOLDEN_GAMMA % 2**64))
    return numbers


def normal(shape: Shape, dtype: Any, like: Value) -> Value:
    """Return an array of standard normal numbers, by the Box-Muller transform."""
    working = np.promote_types(dtype, np.float32)
    with working_on(like):
        radius = ops.sqrt(ops.log(1 - uniform(shape, working, like)) * -2)
        return ops.cast(radius * ops.cos(uniform(shape, working, like) * (2 * math.pi)), dtype)
