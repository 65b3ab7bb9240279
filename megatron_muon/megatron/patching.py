"""Tools for changing a module that may or may not have been imported yet."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# What a hook gets as its first argument.
type Original = Callable[..., Any]


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Call `callback` once the module has been imported: now, if it already has."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, callback))


class _ImportWatcher(MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and spec.loader is None:
            self._finish()  # A namespace package has no code to wait for.
        elif spec is not None:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._execute, loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        self._finish()

    def _finish(self) -> None:
        if self in sys.meta_path:
            self._callback()
            sys.meta_path.remove(self)


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Route calls of `owner.name` through `hook(original, ...)`, in its importers as well."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get(name) is original:
            setattr(module, name, wrapper)


@contextmanager
def substituted(module: ModuleType, **substitutes: Any) -> Iterator[None]:
    """Replace some of a module's globals for the length of a `with` block."""
    originals = {name: getattr(module, name) for name in substitutes}
    vars(module).update(substitutes)
    try:
        yield
    finally:
        vars(module).update(originals)
