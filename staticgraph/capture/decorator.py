"""`static_graph`, and what can be asked about a decorated function."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TextIO, TypeVar, overload

from staticgraph.capture.dispatch import Options, Shown, StaticFunction, Stats
from staticgraph.capture.wrappers import DecoratedLink, decorated_link, wrapper_for
from staticgraph.core.link import Link, decorations_of
from staticgraph.errors import explained
from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import keep_python

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def static_graph(
    function: Target,
    /,
    *,
    force_test_define_by_run: bool = ...,
    minimize_cache_size: bool = ...,
    verbosity_level: int = ...,
    enable_double_backprop: bool = ...,
    keep_graph: bool = ...,
    strict: bool = ...,
) -> Target: ...
@overload
def static_graph(
    *,
    force_test_define_by_run: bool = ...,
    minimize_cache_size: bool = ...,
    verbosity_level: int = ...,
    enable_double_backprop: bool = ...,
    keep_graph: bool = ...,
    strict: bool = ...,
) -> Callable[[Target], Target]: ...
def static_graph(
    *args: Callable[..., Any],
    force_test_define_by_run: bool = False,
    minimize_cache_size: bool = False,
    verbosity_level: int = 0,
    enable_double_backprop: bool = False,
    keep_graph: bool = False,
    strict: bool = False,
) -> Any:
    """Compile a link, a method, or any function, such as a whole training step.

    A decorated call gives what the undecorated call gives. Use it as `@static_graph` or as
    `@static_graph(...)`, with these options:

    - `strict`: raise `StaticGraphError` if calls fall back or keep running their Python.
    - `keep_graph`: keep what a later `backward` needs even if `backward` ran inside the call.
    - `force_test_define_by_run`: run undecorated while `config.train` is false.
    - `minimize_cache_size`: keep only the two latest schedules.
    - `verbosity_level`: if not 0, print the cause of each recompile.
    - `enable_double_backprop`: accepted; double backprop always works.
    """
    options = Options(
        force_test_define_by_run, minimize_cache_size, verbosity_level, keep_graph, strict
    )
    return _applied(functools.partial(decorate, options=options), args)


def compiled_if_it_pays(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate, on the user's behalf, a function whose Python will run on every call."""
    return decorate(function, Options(quiet=True, never_replays=True))


def compiled_for_training(step: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a step that a snapshot may resume. NumPy would round otherwise than its kernels."""
    return decorate(step, Options(is_resumable=True))


def decorate(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    if isinstance(function, type) and issubclass(function, Link):
        raise TypeError(
            explained(
                "static_graph takes a function, a method or a link.",
                cause=f"it was given the class {function.__name__}.",
                fix="decorate its forward method, or an instance.",
            )
        )
    if not isinstance(function, Link):
        return wrapper_for(StaticFunction(function, options, Shown.of(function)))
    link = function.undecorated if isinstance(function, DecoratedLink) else function
    shown = Shown.of(getattr(type(link), "forward", type(link).__call__))
    return decorated_link(link, StaticFunction(operator.call, options, shown))


@overload
def static_code(function: Target, /) -> Target: ...
@overload
def static_code() -> Callable[[Target], Target]: ...
def static_code(*args: Callable[..., Any]) -> Any:
    """Mark a function that has to run on every call of the decorated function that calls it."""

    def mark(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            keep_python(Obstacle.STATIC_CODE)
            return function(*args, **kwargs)

        return marked

    return _applied(mark, args)


def _applied(decorator: Callable[[Any], Any], args: tuple[Any, ...]) -> Any:
    if len(args) > 1 or not all(map(callable, args)):
        raise TypeError("this decorator takes one function, and its options by keyword")
    return decorator(*args) if args else decorator


def is_decorated(target: Any) -> bool:
    """Tell whether `target` is a decorated function, or a link tree with a decorated method."""
    return bool(decorations_of(target))


def _required(target: Any) -> list[Any]:
    keep_python(Obstacle.UNGUARDED, "it asks about a decorated function")
    if found := decorations_of(target):
        return found
    raise TypeError(
        explained(
            "this takes a decorated function, or a chain with a decorated method.",
            cause=f"it received a {type(target).__name__} without @static_graph.",
            fix="pass the function that static_graph returned.",
        )
    )


def stats(target: Any) -> Stats:
    """Count the calls of a decorated function. A method's counts cover all its instances."""
    counts = [vars(static.stats).values() for static in _required(target)]
    return Stats(*map(sum, zip(*counts, strict=True)))


def explain(target: Any, file: TextIO | None = None) -> None:
    """Print a decorated function's schedules, its recompiles and what keeps its Python running."""
    for static in _required(target):
        counts = static.stats
        parts = [
            f"{static.name}: {counts.traces} traces, {counts.replays} replays "
            f"({counts.followed} followed), {counts.fallbacks} fallbacks"
        ]
        for cache, title in ((static.cache, ""), (static.backward_cache, "backward: ")):
            for code in cache.codes():
                parts += [f"{title}sizes that vary: {code.family}"] if code.family else []
                parts.append(f"{title}{code.text}")
        parts += [f"recompiled: {cause}" for cause in static.cache.recompiles]
        if static.cache.waits:
            parts.append(f"interpreted {static.cache.waits} new graphs, to see them again first")
        parts += [
            f"ran each step of the scan at {at}: {why}" for at, why in static.unrolled.items()
        ]
        parts += [f"fell back: {cause}" for cause in sorted(static.fallback_reasons)]
        if static.resizing.obstacle is not None:
            parts.append(f"runs its Python for each new shape: {static.resizing.obstacle}")
        if static.prover.finding is not None and not static.is_replaying:
            parts.append(static.why_followed())
        print(*parts, sep="\n", file=file)
