"""What `config.debug` adds to each step of the tape: a search for NaN, and where it was made."""

from __future__ import annotations

import contextlib
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from staticgraph.core.recording import slot
from staticgraph.errors import PACKAGE_FOLDER, Site, explained, user_site
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import concrete, keep_python
from staticgraph.ir.spec import Value
from staticgraph.support.arrays import working_on

_warned: dict[str, dict[Any, Any]] = {}  # By file, so that the default filter shows each once.


def users_stack() -> traceback.StackSummary:
    """Return the calls in progress, outermost first, without this package's own."""
    frames = [x for x in traceback.extract_stack() if not x.filename.startswith(PACKAGE_FOLDER)]
    return traceback.StackSummary.from_list(frames)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn of a likely mistake at the user's line, in every call: a replay would stay silent."""
    keep_python(Obstacle.UNGUARDED, "it gives a warning")
    file, line, _ = user_site() or Site("<unknown>", 0)
    registry = _warned.setdefault(file, {})
    warnings.warn_explicit(message, category, file, line, registry=registry)


def _has_nan(values: Iterable[Value | None]) -> bool:
    if slot.recorder is not None and slot.recorder.is_export:
        return False
    arrays = [getattr(value, "_data", value) for value in values]
    floats = [concrete(x) for x in arrays if x is not None and x.dtype.kind == "f"]
    return any(map(_holds_nan, floats))


def _holds_nan(array: Value) -> bool:
    with working_on(array):
        return bool((array != array).any())


def _refuse(where: str, cause: str, fix: str, creator: Any = None) -> None:
    stack = creator and creator._applied_at
    site = Site(stack[-1].filename, stack[-1].lineno) if stack else None
    raise RuntimeError(explained(f"NaN appeared in {where}.", cause, fix, site))


def _refuse_step(where: str, inputs: Iterable[Value | None], creator: Any = None) -> None:
    if _has_nan(inputs):
        cause, fix = "it was given a NaN.", "check the data, or turn config.debug on earlier."
    else:
        cause = "it met a value outside its domain, or a form such as inf - inf or 0 * inf."
        fix = "clip its argument or add a small number to it, or lower the learning rate."
    _refuse(where, cause, fix, creator)


def check_results(label: str, inputs: Iterable[Value], results: Iterable[Value | None]) -> None:
    if _has_nan(results):
        arrays = [x for x in inputs if hasattr(x, "dtype")]
        _refuse_step(f"the forward computation of {label}", arrays)


def check_gradients(creator: Any, gys: Iterable[Value | None], gxs: Iterable[Value | None]) -> None:
    if _has_nan(gxs):
        _refuse_step(f"the backward computation of {creator.label}", gys, creator)


def check_sum(total: Value, earlier: Value, creator: Any = None) -> None:
    """Check a gradient that has been added to an earlier one."""
    if not _has_nan([total]):
        return
    if _has_nan([earlier]):
        cause = "the gradient that was added to already held NaN."
        fix = "call cleargrads() before backward()."
    else:
        cause, fix = "infinities of both signs were added.", "keep the slopes finite, as by F.clip."
    _refuse("a sum of gradients", cause, fix, creator)


@contextlib.contextmanager
def blaming(creator: Any) -> Iterator[None]:
    """Add to any error of a step's backward where that step was applied."""
    try:
        yield
    except Exception as error:
        if creator._applied_at:
            lines = "".join(creator._applied_at.format()).rstrip()
            error.add_note(f"{creator.label} was applied here:\n{lines}")
        raise
