"""Keeps track of a Variable's shallow copies, which are given each array that it is given."""

from __future__ import annotations

import weakref
from typing import Self

from staticgraph.ir.obstacles import Obstacle
from staticgraph.ir.op import keep_python

SHARING_FIELDS = ("_is_shared", "_sharers")


class Sharer:
    """A member of a group of shallow copies. All hold one list, which keeps none of them alive."""

    _is_shared = False  # Whether it has `_sharers`, which guards could not follow.
    _sharers: list[weakref.ref[Self]]

    def _share_with(self, clone: Self) -> None:
        if not (self._is_shared and self._other_sharers()):
            self._sharers = [weakref.ref(self)]
        self._sharers.append(weakref.ref(clone))
        clone._sharers = self._sharers
        clone._is_shared = self._is_shared = True

    def _other_sharers(self) -> list[Self]:
        keep_python(Obstacle.CHANGES, "the array of a Variable that has shallow copies")
        alive = [x for reference in self._sharers if (x := reference()) is not None]
        alive = [x for x in alive if x._sharers is self._sharers]
        self._sharers[:] = map(weakref.ref, alive)
        self._is_shared = len(alive) > 1
        return [x for x in alive if x is not self]

    def _stop_sharing(self) -> None:
        if self._is_shared:
            self._is_shared, self._sharers = False, []
