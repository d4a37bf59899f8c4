"""Inductor's kernels are no ops, so each graph that it compiled is scanned as one region."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .. import _torch
from .._native.extension import native
from .patches import Patch
from .policy import scanning_policy

_MODULE, _CLASS = _torch.COMPILED_GRAPH


def _wrap(call: Callable[[Any, Sequence[Any]], Any]) -> Callable[[Any, Sequence[Any]], Any]:
    @_torch.uncompiled
    def run_region(graph: Any, inputs: Sequence[Any]) -> Any:
        if scanning_policy() is None:
            return call(graph, inputs)
        mutated = [inputs[position] for position in _torch.mutated_inputs(graph)]
        region, results = native.CompiledRegion(inputs), ()
        try:
            results = call(graph, inputs)
            return results
        finally:
            region.finish(results or (), mutated)

    return run_region


_patch = Patch("__call__", _wrap)


class _PatchOnImport:
    """Importing inductor takes seconds, which a program that never compiles should not pay."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _MODULE else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                _patch.apply(getattr(module, _CLASS))

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


_finder = _PatchOnImport()


def install() -> None:
    if graph_class := getattr(sys.modules.get(_MODULE), _CLASS, None):
        _patch.apply(graph_class)
    else:
        sys.meta_path.insert(0, _finder)


def remove() -> None:
    _patch.undo()
    with suppress(ValueError):
        sys.meta_path.remove(_finder)
