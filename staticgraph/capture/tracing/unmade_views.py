"""Views whose arrays are made only when read, unless their base's shape or flags could change."""

from __future__ import annotations

import weakref

from staticgraph.capture.tracing.tracer import Tracer, array_of, root_of


def has_shared_base(view: Tracer) -> bool:
    """Tell whether other code holds the base's array, and so may assign its shape or its flags."""
    return view._base is not None and view._base._real is not None and root_of(view)._shared


class UnmadeViews:
    def __init__(self) -> None:
        self._by_base: dict[int, list[weakref.ref[Tracer]]] = {}  # By the id of its tracer.

    def add(self, view: Tracer) -> None:
        self._by_base.setdefault(id(view._base), []).append(weakref.ref(view))

    def make_those_of(self, base: Tracer) -> None:
        for reference in self._by_base.pop(id(base), ()):
            if (view := reference()) is not None and view._base is base:
                array_of(view)

    def make_shared(self) -> None:
        for references in self._by_base.values():
            for reference in references:
                if (view := reference()) is not None and has_shared_base(view):
                    array_of(view)
