"""Finds the changes that a function makes to its arguments. It is recorded with copies of their containers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pumice.ml.core.matrix import Matrix
from pumice.ml.transforms import nests
from pumice.ml.transforms.state.places import ABSENT, Attribute, Contents, Flag, Place, Slot


def containers(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return list(filter(nests.is_mutable, nests.parts_of((*args, *kwargs.values()))))


class Arguments:
    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], stand_ins: Sequence[Matrix]) -> None:
        self.containers = containers(args, kwargs)
        parts = nests.parts_of((*args, *kwargs.values()))
        self.own = [part for part in parts if not (nests.is_mutable(part) or isinstance(part, tuple | Matrix))]
        self._before = [_places(container) for container in self.containers]
        self._flags = [(x, x._requires_grad) for x in stand_ins]

    def changes(self) -> list[tuple[Any, Place, Any]]:
        """Each argument that has changed, with the place and its new value."""
        found: list[tuple[Any, Place, Any]] = []
        for container, before in zip(self.containers, self._before, strict=True):
            for place, value in (dict.fromkeys(before, ABSENT) | _places(container)).items():
                if not place.is_unchanged(before.get(place, ABSENT), value):
                    found.append((container, place, value))
        flag = Flag("_requires_grad")
        return found + [(x, flag, not was) for x, was in self._flags if x._node is None and x._requires_grad != was]


def _places(container: Any) -> dict[Place, Any]:
    if isinstance(container, list | dict):
        return {Contents(): Contents().get(container)}
    own = getattr(container, "__dict__", ())
    return {(Attribute if name in own else Slot)(name): value for name, value in nests.fields_of(container).items()}
