"""Random numbers that eager mode and every backend draw alike.

The generator is SplitMix64: the n-th number is a hash of `start + n * gamma`, so its whole state
is one integer, and any element can be computed on its own.
"""

from __future__ import annotations

import copy
import hashlib
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from staticgraph.core.recording import slot
from staticgraph.ir import ops
from staticgraph.ir.elementwise import GOLDEN_GAMMA, Uniform, add, multiply
from staticgraph.ir.op import assign, concrete
from staticgraph.ir.sources import Iota
from staticgraph.ir.spec import Value
from staticgraph.support.arrays import Shape, working_on

_COUNTER = np.dtype(np.uint64)


class Generator:
    """The process's stream of random numbers."""

    def __init__(self) -> None:
        self.counter = np.zeros((), _COUNTER)  # Schedules hold this array: change it in place.

    def start(self, entropy: bytes) -> None:
        digest = hashlib.blake2b(entropy, digest_size=8).digest()
        self.state = np.array(int.from_bytes(digest, "little"), _COUNTER)

    def position(self) -> Any:
        return self.counter if slot.recorder is None else slot.recorder.lift(self.counter, False)

    @property
    def state(self) -> Value:
        """A copy of the counter. Assign it to repeat what followed."""
        return self.position().copy()

    @state.setter
    def state(self, counter: Value) -> None:
        assign(self.position(), counter)


generator = Generator()


def seed(value: int) -> None:
    """Restart the numbers behind dropout and sampling alone. `numpy.random.seed` restarts all."""
    generator.start(str(operator.index(value)).encode())


def start_from_numpy() -> None:
    """Restart the stream from NumPy's state, without advancing that."""
    _start_from(copy.deepcopy(_numpys.get_bit_generator()))


def _start_from(bits: Any) -> None:
    generator.start(bits.random_raw(4).astype("<u8").tobytes())


_numpys: Any = np.random
_NUMPYS_STATE: Any = vars(np.random.MT19937)["state"]
_counters: dict[int, Any] = {}
"""Where the stream stood when each living state was taken from NumPy, by the id of its key."""


class MT19937(np.random.MT19937):
    """NumPy's global bit generator, with the same numbers, which takes our stream along.

    Being told of a seed costs a replay nothing, as looking for one would. A state names its
    generator's class, so this one has NumPy's name.
    """

    def _legacy_seeding(self, seed: Any) -> None:
        super()._legacy_seeding(seed)  # type: ignore[misc]
        _start_from(self)
        super()._legacy_seeding(seed)  # type: ignore[misc]  # Quicker than copying the state.

    @property  # type: ignore[override]
    def state(self) -> Any:
        state = _NUMPYS_STATE.__get__(self)
        key = state["state"]["key"]
        _counters[id(key)] = concrete(generator.state)
        weakref.finalize(key, _counters.pop, id(key))
        return state

    @state.setter
    def state(self, state: Any) -> None:
        _NUMPYS_STATE.__set__(self, state)
        key = state[1] if isinstance(state, tuple) else state["state"]["key"]
        if id(key) in _counters:
            generator.state = _counters[id(key)]
        else:
            _start_from(copy.deepcopy(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is NumPy's own, and has no hold on our stream."""
        return np.random.MT19937, (), _NUMPYS_STATE.__get__(self)


def _follow_numpy() -> None:
    if type(_numpys.get_bit_generator()) is np.random.MT19937:
        state = np.random.get_state()
        _numpys.set_bit_generator(MT19937())
        np.random.set_state(state)
    start_from_numpy()


_follow_numpy()


def uniform_from(counter: Value, shape: Shape, dtype: Any, like: Value) -> Value:
    """Return the numbers that follow a position of the stream."""
    steps = ops.reshape(Iota(math.prod(shape), _COUNTER)(like), shape)
    with np.errstate(over="ignore"):
        return Uniform(np.dtype(dtype))(add(multiply(steps, GOLDEN_GAMMA), counter))


def drawn(draw: Callable[[Value, Value], Value], like: Value) -> Value:
    """Return `draw(counter, like's array)`, and move the stream on by as many numbers."""
    counter = generator.position()
    numbers = draw(counter, getattr(like, "_data", like))
    with np.errstate(over="ignore"):
        assign(counter, add(counter, math.prod(numbers.shape) * GOLDEN_GAMMA % 2**64))
    return numbers


def uniform(shape: Shape, dtype: Any, like: Value) -> Value:
    """Return an array of numbers in [0, 1) on the device of `like`, an array or a Variable."""
    return drawn(lambda counter, array: uniform_from(counter, shape, dtype, array), like)


def normal(shape: Shape, dtype: Any, like: Value) -> Value:
    """Return an array of standard normal numbers, by the Box-Muller transform."""
    working = np.promote_types(dtype, np.float32)
    with working_on(like):
        radius = ops.sqrt(ops.log(1 - uniform(shape, working, like)) * -2)
        angle = uniform(shape, working, like) * (2 * math.pi)
        return ops.cast(multiply(radius, ops.cos(angle)), dtype)
