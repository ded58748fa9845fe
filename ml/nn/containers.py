"""Modules that hold other modules in order."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pumice.ml.core.arguments import shown
from pumice.ml.nn.module import Module

__all__ = ["ModuleList", "Sequential"]

Self = TypeVar("Self", bound="Ordered")


class Ordered(Module):
    def _with(self, items: Iterable[tuple[str, Module]]) -> Ordered:
        raise NotImplementedError

    def _items(self) -> list[tuple[str, Any]]:
        self._watch()
        for module in self._modules.values():
            if module is not None:
                module._watch()
        return list(self._modules.items())

    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"{type(self).__name__}: index {index} is out of range for {len(self)} modules")
        return list(self._modules)[index]

    def _checked(self, modules: Iterable[Module]) -> list[Module]:
        modules = list(modules)
        for module in modules:
            if not isinstance(module, Module):
                raise TypeError(f"{type(self).__name__} holds Modules, not {shown(module)}")
        return modules

    def _renumber(self, modules: Iterable[Module]) -> None:
        vars(self)["_modules"] = {str(i): module for i, module in enumerate(self._checked(modules))}
        self._changed()

    def __len__(self) -> int:
        self._watch()
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return (module for _, module in self._items())

    def __getitem__(self, index: int | slice) -> Any:
        return self._with(self._items()[index]) if isinstance(index, slice) else getattr(self, self._name_at(index))

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._name_at(index), *self._checked([module]))

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def append(self: Self, module: Module) -> Self:
        return self.extend([module])

    def extend(self: Self, modules: Iterable[Module]) -> Self:
        for module in self._checked(modules):
            number = len(self._modules)
            while str(number) in self._modules:  # a slice keeps its modules' numbers
                number += 1
            self.add_module(str(number), module)
        return self

    def insert(self: Self, index: int, module: Module) -> Self:
        modules = list(self)
        modules.insert(index, module)
        self._renumber(modules)
        return self


class Sequential(Ordered):
    """Calls its modules in turn. They are named by their numbers, or by the keys of one dict."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        given: Any = modules
        if len(modules) == 1 and isinstance(named := modules[0], Mapping):
            for name, module in zip(named, self._checked(named.values()), strict=True):
                self.add_module(name, module)
        else:
            self.extend(given)

    def _with(self, items: Iterable[tuple[str, Module]]) -> Sequential:
        return Sequential(dict(items))

    def forward(self, x: Any) -> Any:
        module: Any
        for module in self._modules.values():
            x = module(x)
        return x


class ModuleList(Ordered):
    """A list whose modules belong to the module that holds it."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _with(self, items: Iterable[tuple[str, Module]]) -> ModuleList:
        return ModuleList(module for _, module in items)
