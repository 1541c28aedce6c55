"""All that capture assumes of CPython and of NumPy's internals, and a self-test of it.

Where `is_as_assumed` is false, calls are followed on real arrays and no output is used again.
"""

from __future__ import annotations

import ctypes
import dis
import enum
import functools
import gc
import itertools
import sys
import sysconfig
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

OLDEST, NEWEST = (3, 11), (3, 14)


class Role(enum.Enum):
    """What an instruction means to a guard."""

    GLOBAL = enum.auto()
    LOCAL = enum.auto()
    STORE_LOCAL = enum.auto()
    CELL = enum.auto()
    CONSTANT = enum.auto()
    ATTRIBUTE = enum.auto()
    SUPER_ATTRIBUTE = enum.auto()
    STORE_ATTRIBUTE = enum.auto()
    DELETE_ATTRIBUTE = enum.auto()
    IMPORT = enum.auto()
    CALL = enum.auto()
    IDENTITY = enum.auto()
    EQUALITY = enum.auto()  # It compares or hashes.
    NEW_DICT = enum.auto()
    NEW_SET = enum.auto()
    ITERATION = enum.auto()
    FORMAT = enum.auto()
    ITEM = enum.auto()
    MUTATION = enum.auto()  # It may change a container.
    RERAISE = enum.auto()  # A bare `raise`, which may find the caller's exception.
    PLAIN = enum.auto()  # It uses only the stack, and special methods of what is there.
    UNKNOWN = enum.auto()


_OPCODES = {
    Role.GLOBAL: "LOAD_GLOBAL",
    Role.LOCAL: """LOAD_FAST LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST
        LOAD_FAST_BORROW_LOAD_FAST_BORROW""",
    Role.STORE_LOCAL: "STORE_FAST STORE_FAST_STORE_FAST STORE_FAST_LOAD_FAST",
    Role.CELL: "LOAD_DEREF STORE_DEREF DELETE_DEREF",
    Role.CONSTANT: "LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT LOAD_ASSERTION_ERROR",
    Role.ATTRIBUTE: "LOAD_ATTR LOAD_METHOD",
    Role.SUPER_ATTRIBUTE: "LOAD_SUPER_ATTR",
    Role.STORE_ATTRIBUTE: "STORE_ATTR",
    Role.DELETE_ATTRIBUTE: "DELETE_ATTR",
    Role.IMPORT: "IMPORT_NAME",
    Role.CALL: "CALL",
    Role.IDENTITY: "IS_OP",
    Role.EQUALITY: "COMPARE_OP CONTAINS_OP MAP_ADD",
    Role.NEW_SET: "BUILD_SET SET_ADD SET_UPDATE",
    Role.ITERATION: "FOR_ITER GET_ITER",
    Role.NEW_DICT: "BUILD_CONST_KEY_MAP BUILD_MAP",
    Role.FORMAT: "FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE",
    Role.ITEM: "BINARY_SUBSCR",
    Role.MUTATION: "DELETE_SUBSCR STORE_SLICE STORE_SUBSCR",
    Role.PLAIN: """BEFORE_WITH BINARY_OP BINARY_SLICE BUILD_LIST
        BUILD_SLICE BUILD_STRING BUILD_TUPLE CALL_FUNCTION_EX CALL_KW CHECK_EXC_MATCH
        CLEANUP_THROW COPY COPY_FREE_VARS DELETE_FAST DICT_MERGE DICT_UPDATE END_FOR
        END_SEND GET_LEN GET_YIELD_FROM_ITER IMPORT_FROM INTRINSIC_LIST_TO_TUPLE
        INTRINSIC_STOPITERATION_ERROR INTRINSIC_UNARY_POSITIVE JUMP_BACKWARD
        JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP KW_NAMES
        LIST_APPEND LIST_EXTEND LIST_TO_TUPLE LOAD_CLOSURE LOAD_FAST_AND_CLEAR LOAD_SPECIAL
        MAKE_CELL MAKE_FUNCTION MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE NOP NOT_TAKEN POP_EXCEPT
        POP_ITER POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
        POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE
        POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE
        POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PUSH_EXC_INFO RAISE_VARARGS RERAISE RESUME
        RETURN_CONST RETURN_GENERATOR RETURN_VALUE SEND SET_FUNCTION_ATTRIBUTE
        SWAP TO_BOOL UNARY_INVERT UNARY_NEGATIVE UNARY_NOT UNARY_POSITIVE UNPACK_EX
        UNPACK_SEQUENCE WITH_EXCEPT_START YIELD_VALUE""",
}
_ROLES = {name: role for role, names in _OPCODES.items() for name in names.split()}
_PREFIXES = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")


class Instruction(NamedTuple):
    role: Role
    opcode: str
    argument: Any
    line: int | None
    is_joined: bool  # Whether a jump leads to it.

    @property
    def operand_count(self) -> int | None:
        """How many values it makes one of, if it is among the usual parts of an expression."""
        if self.role is Role.ATTRIBUTE or self.opcode.startswith("UNARY"):
            return 1
        if self.opcode in ("BINARY_OP", "BINARY_SLICE", "BINARY_SUBSCR", "COMPARE_OP"):
            return 2 + (self.opcode == "BINARY_SLICE")
        more = {"BUILD_LIST": 0, "BUILD_SLICE": 0, "BUILD_TUPLE": 0, "CALL": 1, "CALL_KW": 2}
        return self.argument + more[self.opcode] if self.opcode in more else None


def instructions(code: CodeType, last_offset: int = sys.maxsize) -> Iterator[Instruction]:
    """Yield a function's instructions in a form that does not depend on Python's version."""
    joined = False
    for each in itertools.takewhile(lambda x: x.offset <= last_offset, dis.get_instructions(code)):
        joined |= each.is_jump_target
        opcode = each.argrepr if each.opname.startswith("CALL_INTRINSIC") else each.opname
        if opcode in _PREFIXES:
            continue
        role, line = _ROLES.get(opcode, Role.UNKNOWN), each.positions and each.positions.lineno
        if opcode == "BINARY_OP" and each.argrepr.startswith("%"):
            role = Role.FORMAT
        elif opcode == "BINARY_OP" and each.argrepr == "[]":
            role = Role.ITEM
        elif opcode == "BINARY_OP" and each.argrepr.endswith("="):
            role = Role.MUTATION
        elif opcode == "COMPARE_OP" and each.argval not in ("==", "!="):
            role = Role.PLAIN
        elif opcode == "RAISE_VARARGS" and not each.arg:
            role = Role.RERAISE
        elif opcode == "KW_NAMES":  # Python 3.11 does not look these up.
            each = each._replace(argval=code.co_consts[each.arg or 0])
        is_pair = role in (Role.LOCAL, Role.STORE_LOCAL) and type(each.argval) is tuple
        for argument in each.argval if is_pair else [each.argval]:
            yield Instruction(role, opcode, argument, line or None, joined)
            role, joined = Role.LOCAL if opcode == "STORE_FAST_LOAD_FAST" else role, False


@functools.lru_cache(maxsize=2048)
def just_assigned(code: CodeType) -> dict[int, list[str]]:
    """Return, by `f_lasti`, variables that have just been assigned, so are not on the stack."""
    found: dict[int, list[str]] = {}
    names: list[str] = []
    for each in dis.get_instructions(code):
        is_jump = each.opname in ("JUMP_FORWARD", "JUMP_BACKWARD")
        for offset in [each.offset, *[each.argval] * is_jump] if names else ():
            found.setdefault(offset, []).extend(names)
        if each.opname in ("STORE_FAST", "STORE_FAST_STORE_FAST", "STORE_DEREF"):
            names += each.argval if type(each.argval) is tuple else [each.argval]
        elif each.opname != "EXTENDED_ARG":
            names = []
    return found


@functools.lru_cache(maxsize=2048)
def while_lines(code: CodeType) -> set[int | None]:
    """Return the lines that jump back, other than to the head of a `for` loop."""
    steps, heads = list(dis.get_instructions(code)), set()
    for each in reversed(steps):
        if each.opname == "FOR_ITER" or (
            each.opname == "EXTENDED_ARG" and each.offset + 2 in heads
        ):
            heads.add(each.offset)
    jumps = [x for x in steps if "JUMP_BACKWARD" in x.opname and "INTERRUPT" not in x.opname]
    return {x.positions and x.positions.lineno for x in jumps if x.argval not in heads}


def only_calls(code: CodeType, name: str) -> bool:
    """Tell whether a function loads a global only to call it. Such a load pushes a NULL too."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    loads = [(x, then) for x, then in pairs if x.opname == "LOAD_GLOBAL" and x.argval == name]
    return all("NULL" in x.argrepr and then.opname != "LOAD_ATTR" for x, then in loads)


def has_handlers(code: CodeType) -> bool:
    """Tell whether a function has an `except` or a `finally`."""
    pairs = itertools.pairwise([step.opcode for step in instructions(code)])
    return any(first == "PUSH_EXC_INFO" and then != "WITH_EXCEPT_START" for first, then in pairs)


def is_sole_holder(frame: FrameType, name: str) -> bool:
    """Tell whether nothing but a variable refers to its value. Until 3.13, `f_locals` does too."""
    variables = frame.f_locals
    return holders(variables, name) == 1 + (type(variables) is dict)


def raises_or_calls(frame: FrameType) -> bool:
    """Tell whether a frame stands at a `raise` or a call, and so at no lookup of its own."""
    opcode = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return opcode.startswith(("RAISE", "CALL", "PRECALL"))


def stores_item(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "STORE_SUBSCR"


def holders(container: Any, key: Any) -> int:
    """Count the references to `container[key]`, weak ones and the container's own included."""
    # An item is always passed as a new reference, which a local variable may not be.
    return sys.getrefcount(container[key]) - 1 + weakref.getweakrefcount(container[key])


def holders_code(item: str) -> str:
    """Return `holders(...) + 1` as an expression, for code that has `HOLDERS_NAMES` as globals."""
    return f"getrefcount({item}) + getweakrefcount({item})"


HOLDERS_NAMES = {"getrefcount": sys.getrefcount, "getweakrefcount": weakref.getweakrefcount}
_WORD = ctypes.sizeof(ctypes.c_void_p)
_VERSION_TAG = object.__basicsize__ + 46 * _WORD


def class_version(cls: type) -> ctypes.c_uint:
    """Return a live view of the tag that changes with a class or its bases, or is 0 if it has none.

    The caller must keep the class alive.
    """
    type.__getattribute__(cls, "__subclasshook__")  # A lookup gives a changed class a new tag.
    return ctypes.c_uint.from_address(id(cls) + _VERSION_TAG)


def replace_locals(frame: FrameType, replacement: Callable[[Any], Any]) -> None:
    """Apply a function to the variables of a frame that is running."""
    for name, value in list(frame.f_locals.items()):
        if (new := replacement(value)) is not value:
            frame.f_locals[name] = new
            if sys.version_info < (3, 13):  # Until then `f_locals` was a copy.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def replace_item(items: tuple[Any, ...], index: int, new: Any) -> None:
    """Change a tuple in place, for when what holds it cannot be given another."""
    _repoint(id(items) + tuple.__basicsize__ + index * _WORD, tuple.__getitem__(items, index), new)


def replace_field(holder: Any, old: Any, new: Any) -> None:
    """Change what an immutable object of fixed size holds, if it takes values of any type there."""
    words = range(id(holder) + object.__basicsize__, id(holder) + type(holder).__basicsize__, _WORD)
    found = [x for x in words if ctypes.c_void_p.from_address(x).value == id(old)]
    if len(found) == sum(x is old for x in gc.get_referents(holder)):  # Else one owns nothing.
        for address in found:
            _repoint(address, old, new)


def _repoint(address: int, old: Any, new: Any) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
    ctypes.c_void_p.from_address(address).value = id(new)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))


_ERROR_STATE = getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None)
error_state: Callable[[], object] = object if _ERROR_STATE is None else _ERROR_STATE.get
"""Return an object that is replaced whenever `np.errstate` changes. It is quicker than `geterr`."""


_PRINT_OPTIONS = getattr(sys.modules.get("numpy._core.printoptions"), "format_options", None)
print_options: Callable[[], Any] = _PRINT_OPTIONS.get if _PRINT_OPTIONS else np.get_printoptions
"""Return NumPy's options for printing, where possible without the copy that it would make."""


def warning_filters() -> Any:
    """Return the list in force, which since 3.14 may belong to the context."""
    return getattr(warnings, "_get_filters", lambda: warnings.filters)()


def restore_error_state(state: object) -> None:
    if _ERROR_STATE is not None:
        _ERROR_STATE.set(state)


def numpy_may_raise() -> bool:
    """Tell whether a floating-point error would do more than warn."""
    return _may_raise(error_state())


@functools.lru_cache(maxsize=1)
def _may_raise(current_state: object) -> bool:
    return not {"ignore", "warn"}.issuperset(np.geterr().values())


def _counts_references() -> bool:
    items = [np.empty(1)]
    alone = holders(items, 0)
    view, weak = items[0][:], weakref.ref(items[0])
    generated = eval(holders_code("items[0]"), HOLDERS_NAMES | {"items": items})
    return (alone, holders(items, 0), generated) == (1, 3, 4) and view.base is weak()


def _tags_classes() -> bool:
    base: Any = type("Base", (), {})
    derived = type("Derived", (base,), {})
    tag = class_version(derived)
    first, second = tag.value, class_version(derived).value
    base.member = None
    return 0 != first == second != tag.value and class_version(derived).value not in (0, first)


def _lays_out_tuples() -> bool:
    items = (object(), object())
    found = (ctypes.c_void_p * 2).from_address(id(items) + tuple.__basicsize__)
    return list(found) == list(map(id, items))


def _sample(value: Any) -> Any:
    value.real = len(value.imag) is value
    return value


def _names_operands() -> bool:
    found = [(x.role, x.argument) for x in instructions(_sample.__code__) if x.role != Role.PLAIN]
    value = (Role.LOCAL, "value")
    return found == [
        (Role.GLOBAL, "len"), value, (Role.ATTRIBUTE, "imag"), (Role.CALL, 1), value,
        (Role.IDENTITY, 0), value, (Role.STORE_ATTRIBUTE, "real"), value,
    ]  # fmt: skip


def _traces_lines() -> bool:
    def outer(value: int) -> tuple[int, int]:
        return inner(value), value

    def inner(value: int) -> int:
        return value

    def hook(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code is inner.__code__ and event == "line" and frame.f_back is not None:
            for each in (frame, frame.f_back):
                replace_locals(each, lambda value: 2 if value == 1 else value)
        return hook

    earlier = sys.gettrace()
    try:
        sys.settrace(hook)
        return outer(1) == (2, 2)
    finally:
        sys.settrace(earlier)


def _finds_sole_holders() -> bool:
    value, frame = object(), sys._getframe()
    alone, others = is_sole_holder(frame, "value"), [value]
    return alone and not is_sole_holder(frame, "value") and len(others) == 1


def _notices_error_states() -> bool:
    before = error_state()
    with np.errstate(all="raise"):
        return error_state() is not before


SELF_TESTS = (
    _counts_references,
    _tags_classes,
    _lays_out_tuples,
    _names_operands,
    _traces_lines,
    _finds_sole_holders,
    _notices_error_states,
)


@functools.cache
def is_as_assumed() -> bool:
    is_known = sys.implementation.name == "cpython" and OLDEST <= sys.version_info[:2] <= NEWEST
    try:
        return is_known and all(test() for test in SELF_TESTS)
    except Exception:
        return False


def can_reuse_arrays() -> bool:
    """Without the GIL, a reference may be taken between a count and the use that rests on it."""
    return is_as_assumed() and not sysconfig.get_config_var("Py_GIL_DISABLED")
