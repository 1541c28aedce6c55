"""The native side of a call: check the arrays, walk the steps, share them with the team.

All tables are int64 words; the classes below name the positions.

The parts of a step form a tree. Whoever has a part posts its children in their mailboxes, runs
its own, takes back any child that its worker has not begun, and waits for the others. So a worker
that is asleep, descheduled or lost in a fork costs time but never correctness, and the parts,
hence the results, do not depend on timing.

Every hand-over between threads is a release paired with an acquire of the same word: a mailbox's
`TICKET` in both directions, or a `BUSY` word from one holder to the next. Other words that two
threads may touch at once only steer choices, and are relaxed atomics.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple

from staticgraph_kernels.cpu.frame import KernelText
from staticgraph_kernels.cpu.host import is_x86
from staticgraph_kernels.llvm import Function, Index, module_text


class Header:
    ARGUMENTS, DESCRIPTIONS, STEP_COUNT, STEPS, ARENA_BYTES, SHARED, MOST_PARTS = range(7)
    ALONE, CALLS, USUAL_TIME, TRIAL_TIME, ADDRESSES_BUSY, KERNEL_RUNS, WORK = range(7, 14)
    WORDS = 32  # Calls write to the words above, so steps, which workers read, lie apart.


class Argument:
    CHAR, ITEMSIZE, RANK, SHAPE, BYTES, WRITTEN, LAST_ADDRESS, WORDS = range(8)


class Step:
    FUNCTION, PARTS, REFERENCES, TOTAL, WORDS = range(5)


class Repetition:
    """The references of a step with no function. A `Moved` for each argument follows."""

    LENGTH, ARGUMENTS, STEP_COUNT, STEPS, WORDS = range(5)


class Moved:
    BASE, OFFSET, START, STRIDE, WORDS = range(5)


class Mailbox:
    """A `TICKET` is odd from a post until the part has run. `CLAIM` steps over it when that begins.

    `CLAIM` lies apart, so that it stays in its worker's cache while tickets go to and fro.
    """

    TICKET, STEP, BASES, ASLEEP, LOCK, PART = range(6)
    CLAIM, WORDS = 16, 32  # 16 words are a line of Apple's, or two that x86 fetches as a pair.


class Arena:
    BUSY, ADDRESS, BYTES, WORDS = range(4)


class Shared:
    """What all schedules of a process share."""

    TEAM_BUSY, MAILBOXES, NDARRAY, DIVERTED, LAST_END, SLACK, ARENAS = range(7)
    ARENA_COUNT = 32
    WORDS = ARENAS + ARENA_COUNT * Arena.WORDS


class ArrayFields(NamedTuple):
    """Byte offsets within NumPy 2's array and dtype objects."""

    type: int
    data: int
    rank: int
    shape: int
    dtype: int
    flags: int
    char: int
    byte_order: int
    itemsize: int
    metadata: int

    @classmethod
    def of_this_interpreter(cls) -> ArrayFields:
        offsets = (-8, 0, 8, 16, 40, 48, 9, 10, 24, 40)
        return cls(*(object.__basicsize__ + offset for offset in offsets))


YIELD = "staticgraph_yield"
# Python's own clock is the same on every system, and needs no GIL.
_CLOCK = "PyTime_PerfCounterRaw" if sys.version_info >= (3, 13) else "_PyTime_GetPerfCounter"

_PERIOD, _TRIAL_CALLS = 256, 4
_LONG_STEP_NANOSECONDS = 40_000
FAN_OUT = 8
"""Children of a part. Posts and wakings take turns, and each level adds two hand-overs."""
CONTIGUOUS_AND_ALIGNED, WRITEABLE = 0x101, 0x400
_SPINS_BEFORE_TAKING_BACK, _SPINS_BEFORE_YIELDING = 1 << 5, 1 << 11
_SPINS_BETWEEN_CLOCKS = 1 << 6
_LEAST_PATIENCE, _MOST_PATIENCE = 50_000, 1_000_000  # Nanoseconds. The first is about one waking.
_SHORT_RUN, _MOST_SLACK, _SLACK_PER_WORK = 200_000, 2_000_000, 4


class _Routine(Function):
    def field(self, table: str, word: Index) -> str:
        return self.advance(table, "i8", word)

    def word(self, table: str, word: Index, type_: str = "i64") -> str:
        return self.let(f"load {type_}, ptr {self.field(table, word)}")

    def set_word(self, table: str, word: Index, value: str) -> None:
        self.do(f"store {value}, ptr {self.field(table, word)}")

    def row(self, table: str, index: Index, words: int) -> str:
        return self.field(table, self.affine([(index, words)]))

    def member(self, owner: str, offset: int, type_: str) -> str:
        """Read a field of a C structure, widening a narrow integer."""
        value = self.let(f"load {type_}, ptr {self.advance(owner, 'u1', offset)}")
        return value if type_ in ("ptr", "i64") else self.let(f"zext {type_} {value} to i64")

    def peek(self, pointer: str) -> str:
        return self.let(f"load atomic i64, ptr {pointer} acquire, align 8")

    def hint(self, table: str, word: Index) -> str:
        return self.let(f"load atomic i64, ptr {self.field(table, word)} monotonic, align 8")

    def set_hint(self, table: str, word: Index, value: Index) -> None:
        self.do(f"store atomic i64 {value}, ptr {self.field(table, word)} monotonic, align 8")

    def publish(self, pointer: str, value: Index) -> None:
        self.do(f"store atomic i64 {value}, ptr {pointer} release, align 8")

    def claim(self, pointer: str, old: Index, new: Index) -> str:
        pair = self.let(f"cmpxchg ptr {pointer}, i64 {old}, i64 {new} acq_rel acquire")
        return self.let(f"extractvalue {{i64, i1}} {pair}, 1")

    def is_posted(self, ticket: str) -> str:
        return self.let(f"trunc i64 {ticket} to i1")

    def serve(self, box: str, ticket: str, boxes: str, part: Index) -> None:
        """Run a posted part and its children, unless another thread has claimed this ticket."""
        before, after = (self.affine([(ticket, 1)], step) for step in (-1, 1))
        with self.when(self.claim(self.field(box, Mailbox.CLAIM), before, after)):
            if not is_x86():  # The code may be new, and this core must not run what it fetched.
                self.call("void", "llvm.aarch64.isb", "i32 15")
            step, bases = (self.word(box, word, "ptr") for word in (Mailbox.STEP, Mailbox.BASES))
            self.share(step, bases, boxes, part)
            self.publish(box, after)

    def share(self, step: str, bases: str, boxes: str, part: Index) -> None:
        self.call("void", "share", f"ptr {step}", f"ptr {bases}", f"ptr {boxes}", f"i64 {part}")

    def run_part(self, step: str, bases: str, part: Index) -> str:
        kernel, references = (self.word(step, w, "ptr") for w in (Step.FUNCTION, Step.REFERENCES))
        return self.let(f"call i32 {kernel}(ptr {bases}, ptr {references}, i64 {part})")

    def nanoseconds(self) -> str:
        if sys.version_info < (3, 13):
            return self.call("i64", _CLOCK)
        self.call("i32", _CLOCK, f"ptr {(stamp := self.variable('i64'))}")
        return self.word(stamp, 0)

    def spin(self, counter: str) -> str:
        """Wait a moment, now and then offering the core to others. Return the count so far."""
        if is_x86():
            self.call("void", "llvm.x86.sse2.pause")
        else:
            self.call("void", "llvm.aarch64.isb", "i32 15")
        spins = self.affine([(self.word(counter, 0), 1)], 1)
        self.set_word(counter, 0, f"i64 {spins}")
        with self.when(self.compare("eq", self.divide(spins, _SPINS_BEFORE_YIELDING)[1], 0)):
            self.call("i32", YIELD)
        return str(spins)


def _worker() -> Function:
    """A worker sleeps once spinning has spent its patience. Work earns twice its time."""
    f = _Routine("void @staticgraph_worker(ptr %box) nounwind")
    counter, seen, has_worked, patience, clock = slots = [f.variable("i64") for _ in range(5)]
    for slot in slots:
        f.set_word(slot, 0, "i64 0")
    part = f.word("%box", Mailbox.PART)
    boxes = f.row("%box", part, -Mailbox.WORDS)
    with f.forever():
        f.set_word(clock, 0, f"i64 {f.nanoseconds()}")
        f.set_word(patience, 0, f"i64 {_LEAST_PATIENCE}")
        with f.forever() as tired:
            ticket = f.peek("%box")
            with f.when(f.is_posted(ticket)), f.when(f.compare("ne", ticket, f.word(seen, 0))):
                for slot, value in (seen, ticket), (counter, 0), (has_worked, 1):
                    f.set_word(slot, 0, f"i64 {value}")
                f.serve("%box", ticket, boxes, part)
            with f.when(f.compare("eq", f.divide(f.spin(counter), _SPINS_BETWEEN_CLOCKS)[1], 0)):
                before, now = f.word(patience, 0), f.nanoseconds()
                passed = f.minus(now, f.word(clock, 0))
                earned = f.affine([(f.larger(before, _LEAST_PATIENCE), 1), (passed, 2)])
                is_idle = f.compare("eq", f.word(has_worked, 0), 0)
                left = f.choose(is_idle, f.minus(before, passed), f.smaller(earned, _MOST_PATIENCE))
                for slot, value in (patience, left), (clock, now), (has_worked, 0):
                    f.set_word(slot, 0, f"i64 {value}")
                f.leave_if(f.compare("slt", left, 0), tired)
        # A post that just misses this is taken back, and the next one wakes the worker.
        f.publish(f.field("%box", Mailbox.ASLEEP), 1)
        f.call(
            "i32", "PyThread_acquire_lock", f"ptr {f.word('%box', Mailbox.LOCK, 'ptr')}", "i32 1"
        )
    f.do("unreachable")
    return f


def _share() -> Function:
    """Run a part and all those below it. Only the holder of a part posts to its children."""
    f = _Routine("internal void @share(ptr %step, ptr %bases, ptr %boxes, i64 %part) nounwind")
    counter = f.variable("i64")
    f.set_word(counter, 0, "i64 0")
    first = f.affine([("%part", FAN_OUT)], 1)
    end = f.smaller(f.affine([(first, 1)], FAN_OUT), f.word("%step", Step.PARTS))
    with f.loop(first, end) as child:
        box = f.row("%boxes", child, Mailbox.WORDS)
        ticket = f.affine([(f.hint(box, Mailbox.TICKET), 1)], 1)
        is_asleep = f.compare("ne", f.hint(box, Mailbox.ASLEEP), 0)
        f.set_word(box, Mailbox.STEP, "ptr %step")
        f.set_word(box, Mailbox.BASES, "ptr %bases")
        f.publish(box, ticket)
        with f.when(is_asleep):
            f.do("fence acquire")  # For the lock's address.
            f.set_hint(box, Mailbox.ASLEEP, 0)
            f.call("void", "PyThread_release_lock", f"ptr {f.word(box, Mailbox.LOCK, 'ptr')}")
    f.run_part("%step", "%bases", "%part")
    # Trying a claim takes it out of the worker's cache, so a punctual worker is spared that.
    with f.loop(first, end) as child, f.forever() as done:
        ticket = f.peek(box := f.row("%boxes", child, Mailbox.WORDS))
        f.leave_if(f.let(f"xor i1 {f.is_posted(ticket)}, true"), done)
        with f.when(f.compare("sgt", f.spin(counter), _SPINS_BEFORE_TAKING_BACK)):
            f.serve(box, ticket, "%boxes", child)
            f.leave_if("true", done)
    with f.loop(first, end) as child, f.forever() as done:
        ticket = f.peek(f.row("%boxes", child, Mailbox.WORDS))
        f.leave_if(f.let(f"xor i1 {f.is_posted(ticket)}, true"), done)
        f.spin(counter)
    f.do("ret void")
    return f


def _perform(f: _Routine, step: str, bases: str, boxes: str, failed: Callable[[str], None]) -> None:
    """Run one step, in a routine that has `%times`. `boxes` is null if the caller has no team."""
    with f.when(f.compare("eq", f.word(step, Step.FUNCTION), 0)):  # A loop has no parts.
        repetition = f.word(step, Step.REFERENCES, "ptr")
        given = repetition, bases, boxes, "%times"
        f.do(f"call void @repeat({', '.join(f'ptr {pointer}' for pointer in given)})")
    parts, has_team = f.word(step, Step.PARTS), f.let(f"icmp ne ptr {boxes}, null")
    together = f.let(f"and i1 {has_team}, {f.compare('sgt', parts, 1)}")
    with f.when(together):
        f.share(step, bases, boxes, 0)
    with f.loop(0, f.let(f"select i1 {together}, i64 0, i64 {parts}")) as part:
        failed(f.run_part(step, bases, part))


def _repeat() -> Function:
    """Run a loop's steps on bases of their own. None of them is a check, so none fails.

    If there are `times`, each step adds its nanoseconds to the word of them that it names.
    """
    given = "ptr %loop, ptr %outer, ptr %boxes, ptr %times"
    f = _Routine(f"internal void @repeat({given}) nounwind")
    is_timed = f.let("icmp ne ptr %times, null")

    def add_clock(step: str, sign: int) -> None:
        with f.when(is_timed):
            place = f.word(step, Step.TOTAL)
            total = f.affine([(f.nanoseconds(), sign), (f.word("%times", place), 1)])
            f.set_word("%times", place, f"i64 {total}")

    count, steps = f.word("%loop", Repetition.ARGUMENTS), f.word("%loop", Repetition.STEPS, "ptr")
    bases = f.let(f"alloca i64, i64 {f.affine([(count, 1)], 1)}, align 64")
    arguments, moves = f.field(bases, 1), f.field("%loop", Repetition.WORDS)
    f.set_word(bases, 0, f"i64 {f.word('%outer', 0)}")
    with f.loop(0, count) as number:
        moved = f.row(moves, number, Moved.WORDS)
        parts = [f.word("%outer", f.word(moved, Moved.BASE))]
        parts += f.word(moved, Moved.OFFSET), f.word(moved, Moved.START)
        f.set_word(arguments, number, f"i64 {f.affine([(part, 1) for part in parts])}")
    with f.loop(0, f.word("%loop", Repetition.LENGTH)):
        with f.loop(0, f.word("%loop", Repetition.STEP_COUNT)) as number:
            add_clock(step := f.row(steps, number, Step.WORDS), -1)
            _perform(f, step, bases, "%boxes", lambda status: None)
            add_clock(step, 1)
        with f.loop(0, count) as number:
            stride = f.word(f.row(moves, number, Moved.WORDS), Moved.STRIDE)
            address = f.let(f"add i64 {f.word(arguments, number)}, {stride}")
            f.set_word(arguments, number, f"i64 {address}")
    f.do("ret void")
    return f


def _walk() -> Function:
    """Run steps [first, end). If `times` is given, it receives the time at each boundary."""
    arguments = "ptr %header, ptr %bases, i64 %first, i64 %end, ptr %times, i1 %alone"
    f = _Routine(f"i32 @staticgraph_walk({arguments}) nounwind")
    shared, steps = (f.word("%header", word, "ptr") for word in (Header.SHARED, Header.STEPS))
    # A lone caller compares with a value that is never there, and so claims nothing.
    has_team = f.claim(shared, f.let("select i1 %alone, i64 -1, i64 0"), 1)
    status = f.variable("i32")
    f.set_word(status, 0, "i32 0")

    def note_time(boundary: Index) -> None:
        with f.when(f.let("icmp ne ptr %times, null")):
            f.set_word("%times", boundary, f"i64 {f.nanoseconds()}")

    def stop_if_failed(result: str) -> None:
        f.set_word(status, 0, f"i32 {result}")
        f.leave_if(f.let(f"icmp ne i32 {result}, 0"), done)

    team = f.word(shared, Shared.MAILBOXES, "ptr")
    boxes = f.let(f"select i1 {has_team}, ptr {team}, ptr null")
    with f.forever() as done:
        with f.loop("%first", "%end") as number:
            note_time(number)
            _perform(f, f.row(steps, number, Step.WORDS), "%bases", boxes, stop_if_failed)
        note_time("%end")
        f.leave_if("true", done)
    with f.when(has_team):
        f.publish(shared, 0)
    f.do(f"ret i32 {f.word(status, 0, 'i32')}")
    return f


def _run() -> Function:
    """Walk all the steps, with the team or alone, whichever has lately been quicker.

    Whether short kernels gain from a team depends on where the system has put its threads and on
    what else is running, and both change. So every period ends with a few calls made the other
    way. The parts are the same either way, and so are the results. Threads that run one program
    at once may garble these counts, which affects only the choice.

    Time between runs adds to the process's slack, and work takes from it. While there is slack, a
    short run is not worth waking the team for.
    """
    f = _Routine("internal i32 @run(ptr %header, ptr %bases) nounwind")
    steps = ["ptr %header", "ptr %bases", "i64 0", f"i64 {f.word('%header', Header.STEP_COUNT)}"]

    def walk(alone: str) -> str:
        return f.call("i32", "staticgraph_walk", *steps, "ptr null", f"i1 {alone}")

    most_parts = f.word("%header", Header.MOST_PARTS)
    with f.when(f.compare("sle", most_parts, 1)):
        f.return_if("true", f"i32 {walk('true')}")
    shared, start = f.word("%header", Header.SHARED, "ptr"), f.nanoseconds()
    gap = f.minus(start, f.hint(shared, Shared.LAST_END))
    slack = f.smaller(f.affine([(gap, 1), (f.hint(shared, Shared.SLACK), 1)]), _MOST_SLACK)

    def timed_walk(alone: str) -> tuple[str, Index]:
        status, end = walk(alone), f.nanoseconds()
        elapsed = f.minus(end, start)
        work = f.product([elapsed, f.choose(alone, 1, most_parts)])  # At most.
        f.set_hint("%header", Header.WORK, work)
        f.set_hint(shared, Shared.LAST_END, end)
        f.set_hint(shared, Shared.SLACK, f.larger(f.affine([(work, -_SLACK_PER_WORK)], slack), 0))
        return status, elapsed

    work = f.hint("%header", Header.WORK)
    is_short = f.both(f.compare("sgt", work, 0), f.compare("slt", work, _SHORT_RUN))
    with f.when(is_short), f.when(f.compare("slt", f.product([work, _SLACK_PER_WORK]), slack)):
        f.return_if("true", f"i32 {timed_walk('true')[0]}")
    calls = f.affine([(f.hint("%header", Header.CALLS), 1)], 1)
    f.set_hint("%header", Header.CALLS, calls)
    on_trial = f.compare("sgt", calls, _PERIOD - _TRIAL_CALLS)
    usually_alone = f.compare("ne", f.hint("%header", Header.ALONE), 0)
    alone = f.let(f"xor i1 {usually_alone}, {on_trial}")
    status, elapsed = timed_walk(alone)
    # Each way is judged by the best of as many recent calls.
    word = f.let(f"select i1 {on_trial}, i64 {Header.TRIAL_TIME}, i64 {Header.USUAL_TIME}")
    first = f.compare("eq", f.divide(calls, _TRIAL_CALLS)[1], 1)
    best = f.let(
        f"select i1 {first}, i64 {elapsed}, i64 {f.smaller(f.hint('%header', word), elapsed)}"
    )
    f.set_hint("%header", word, best)
    # Long kernels always gain, and a trial would cost them as many times as there are threads.
    step_count = f.word("%header", Header.KERNEL_RUNS)
    is_long = f.compare("sgt", elapsed, f.affine([(step_count, _LONG_STEP_NANOSECONDS)]))
    with f.when(is_long), f.when(f.let(f"xor i1 {alone}, true")):
        f.set_hint("%header", Header.CALLS, 0)
    with f.when(f.compare("sge", calls, _PERIOD)):
        f.set_hint("%header", Header.CALLS, 0)
        with f.when(f.compare("slt", best, f.hint("%header", Header.USUAL_TIME))):
            switched = f.let(f"select i1 {usually_alone}, i64 0, i64 1")
            f.set_hint("%header", Header.ALONE, switched)
    f.do(f"ret i32 {status}")
    return f


def _accept(fields: ArrayFields) -> Function:
    """Put the arrays' addresses in `bases[1:]`, if all are exactly what was compiled for.

    Only the thread that `remembers` may use the last call's addresses, or two could mix theirs.
    """
    arguments = "ptr %header, ptr %arrays, i64 %count, ptr %bases, i1 %remembers"
    f = _Routine(f"internal i1 @accept({arguments}) nounwind")
    descriptions = f.word("%header", Header.DESCRIPTIONS, "ptr")
    ndarray = f.word(f.word("%header", Header.SHARED, "ptr"), Shared.NDARRAY)
    addresses = f.field("%bases", 1)

    def require(a: Index, b: Index, predicate: str = "ne") -> None:
        f.return_if(f.compare(predicate, a, b), "i1 false")

    with f.loop(0, "%count") as number:
        array, wanted = (
            f.word("%arrays", number, "ptr"),
            f.row(descriptions, number, Argument.WORDS),
        )
        require(f.member(array, fields.type, "i64"), ndarray)
        dtype = f.member(array, fields.dtype, "ptr")
        require(f.member(dtype, fields.char, "i8"), f.word(wanted, Argument.CHAR))
        require(f.member(dtype, fields.metadata, "i64"), 0)
        require(f.member(dtype, fields.itemsize, "i64"), f.word(wanted, Argument.ITEMSIZE))
        require(f.member(dtype, fields.byte_order, "i8"), ord(">"), "eq")
        needed = f.affine([(f.word(wanted, Argument.WRITTEN), WRITEABLE)], CONTIGUOUS_AND_ALIGNED)
        require(f.let(f"and i64 {f.member(array, fields.flags, 'i32')}, {needed}"), needed)
        rank = f.word(wanted, Argument.RANK)
        require(f.member(array, fields.rank, "i32"), rank)
        shapes = f.member(array, fields.shape, "ptr"), f.word(wanted, Argument.SHAPE, "ptr")
        with f.loop(0, rank) as axis:
            require(f.word(shapes[0], axis), f.word(shapes[1], axis))
        f.set_word(addresses, number, f"i64 {f.member(array, fields.data, 'i64')}")

    def extent(number: Index) -> tuple[str, str, str, str]:
        wanted, start = f.row(descriptions, number, Argument.WORDS), f.word(addresses, number)
        end = f.let(f"add i64 {start}, {f.word(wanted, Argument.BYTES)}")
        return wanted, start, end, f.word(wanted, Argument.WRITTEN)

    # Only an array that has moved since the last accepted call can have come to overlap another.
    with f.loop(0, "%count") as number:
        wanted, start, end, written = extent(number)
        moved = f.compare("ne", start, f.word(wanted, Argument.LAST_ADDRESS))
        with (
            f.when(f.let(f"select i1 %remembers, i1 {moved}, i1 true")),
            f.loop(0, "%count") as other,
        ):
            _, other_start, other_end, other_written = extent(other)
            latest = f.call("i64", "llvm.smax.i64", f"i64 {start}", f"i64 {other_start}")
            overlaps = f.compare("slt", latest, f.smaller(end, other_end))
            with f.when(overlaps), f.when(f.compare("ne", number, other)):
                require(f.let(f"or i64 {written}, {other_written}"), 0)
    with f.when("%remembers"), f.loop(0, "%count") as number:
        wanted, start, _, _ = extent(number)
        f.set_word(wanted, Argument.LAST_ADDRESS, f"i64 {start}")
    f.do("ret i1 true")
    return f


def _claim() -> Function:
    """Python has no atomic operations of its own."""
    f = _Routine("i64 @staticgraph_claim(ptr %busy) nounwind")
    f.return_if(f.claim("%busy", 0, 1), "i64 1")
    f.do("ret i64 0")
    return f


def _release() -> Function:
    f = _Routine("void @staticgraph_release(ptr %busy) nounwind")
    f.publish("%busy", 0)
    f.do("ret void")
    return f


def _entry(fields: ArrayFields) -> Function:
    """A CPython builtin (METH_FASTCALL) whose `self` is (header, otherwise, None, ...).

    Whatever it cannot run at once goes to the Python callable `otherwise`.
    """
    f = _Routine("ptr @staticgraph_entry(ptr %self, ptr %arrays, i64 %count) nounwind")

    def item(index: int) -> str:
        return f.call("ptr", "PyTuple_GetItem", "ptr %self", f"i64 {index}")

    header = f.member(item(0), fields.data, "ptr")
    shared = f.word(header, Header.SHARED, "ptr")
    arenas = f.field(shared, Shared.ARENAS)

    def fits(arena: str) -> str:
        held = f.peek(f.field(arena, Arena.BYTES))
        return f.compare("sge", held, f.word(header, Header.ARENA_BYTES))

    with f.forever() as refused:
        f.leave_if(f.compare("ne", f.hint(shared, Shared.DIVERTED), 0), refused)
        f.leave_if(f.compare("ne", "%count", f.word(header, Header.ARGUMENTS)), refused)
        bases = f.let(f"alloca i64, i64 {f.affine([('%count', 1)], 1)}, align 64")
        remembers = f.claim(busy := f.field(header, Header.ADDRESSES_BUSY), 0, 1)
        given = f"ptr {header}", "ptr %arrays", "i64 %count", f"ptr {bases}", f"i1 {remembers}"
        accepted = f.call("i1", "accept", *given)
        with f.when(remembers):
            f.publish(busy, 0)
        f.leave_if(f.let(f"xor i1 {accepted}, true"), refused)
        with f.loop(0, Shared.ARENA_COUNT) as number:
            arena = f.row(arenas, number, Arena.WORDS)
            with f.when(fits(arena)), f.when(f.claim(arena, 0, 1)):
                with f.when(f.let(f"xor i1 {fits(arena)}, true")):  # It was emptied in between.
                    f.publish(arena, 0)
                    f.leave_if("true", refused)
                f.set_word(bases, 0, f"i64 {f.word(arena, Arena.ADDRESS)}")
                thread = f.call("ptr", "PyEval_SaveThread")
                status = f.call("i32", "run", f"ptr {header}", f"ptr {bases}")
                f.call("void", "PyEval_RestoreThread", f"ptr {thread}")
                f.publish(arena, 0)
                with f.when(f.let(f"icmp ne i32 {status}, 0")):
                    raised = f.let(f"icmp ne ptr {f.call('ptr', 'PyErr_Occurred')}, null")
                    f.return_if(raised, "ptr null")
                    f.leave_if("true", refused)
                none = item(2)
                f.call("void", "Py_IncRef", f"ptr {none}")
                f.return_if("true", f"ptr {none}")
        f.leave_if("true", refused)
    call = [f"ptr {item(1)}", "ptr %arrays", "i64 %count", "ptr null"]
    f.do(f"ret ptr {f.call('ptr', 'PyObject_Vectorcall', *call)}")
    return f


PYTHON_SYMBOLS = (
    "PyEval_RestoreThread", "PyEval_SaveThread", "PyObject_Vectorcall", "PyThread_acquire_lock",
    "PyThread_release_lock", "PyTuple_GetItem", "Py_IncRef", "Py_DecRef", "PyErr_Occurred",
    "PyGILState_Ensure", "PyGILState_Release", "PyLong_FromVoidPtr", "PyObject_CallOneArg", _CLOCK,
)  # fmt: skip


def emit_runtime(fields: ArrayFields) -> KernelText:
    routines = _worker(), _share(), _repeat(), _walk(), _run(), _claim(), _release()
    return KernelText(module_text(*routines, _accept(fields), _entry(fields)))
