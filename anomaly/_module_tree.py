"""The names of modules, parameters and buffers, as the outermost module knows them."""

from collections.abc import Iterable, Iterator
from itertools import chain

from torch import Tensor, nn

from . import _torch
from ._native.extension import native
from ._native.records import Extent, Stack
from ._report.data import ModuleNode


def modules_in(stack: Stack) -> list[nn.Module | None]:
    """The modules being called, outermost first. None stands for one that has been freed."""
    return [call.owner() for call in stack if call.code is _torch.MODULE_CALL and call.owner]


def traced_roots() -> list[nn.Module]:
    """Each module that has been the outermost in a traced call, and is still alive."""
    alive = (reference() for reference in native.outermost_modules())
    return list({id(module): module for module in alive if module is not None}.values())


class ModuleNames:
    """Walks each outermost module once, however many stacks it is asked about."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[nn.Module, dict[int, str]]] = {}

    def of(self, stack: Stack) -> str | None:
        """A module made inside `forward` has no name, and goes by that of its caller."""
        modules = modules_in(stack)
        if not modules:
            return None
        if (root := modules[0]) is None:
            parts = [call.name for call in stack if call.name]
            return ".".join(parts) if len(parts) == len(modules) - 1 else None
        if id(root) not in self._known:
            self._known[id(root)] = root, {id(each): name for name, each in root.named_modules()}
        names = self._known[id(root)][1]
        return next(names[id(module)] for module in reversed(modules) if id(module) in names)


def _named_tensors(roots: Iterable[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    # A part of a model may have been called by itself. The whole gives the fuller name.
    for root in sorted(roots, key=lambda root: -sum(1 for _ in root.modules())):
        for name, tensor in chain(root.named_parameters(), root.named_buffers()):
            if not nn.parameter.is_lazy(tensor):
                yield name, tensor


def name_of_tensor(wanted: Tensor, roots: Iterable[nn.Module]) -> str | None:
    return next((name for name, tensor in _named_tensors(roots) if tensor is wanted), None)


def name_of_memory(wanted: Extent, roots: Iterable[nn.Module]) -> str | None:
    storage, begin, end = wanted
    for name, tensor in _named_tensors(roots):
        if any(
            at == storage and low <= begin < end <= high for at, low, high in native.extents(tensor)
        ):
            return name
    return None


def modules_around(root: nn.Module, name: str | None) -> tuple[ModuleNode, ...]:
    """The named module, its ancestors and their children, in the order of named_modules()."""
    parts = name.split(".") if name else []
    opened = {".".join(parts[:length]) for length in range(len(parts) + 1)}
    return tuple(
        ModuleNode(each, type(module).__name__)
        for each, module in root.named_modules()
        if each.rpartition(".")[0] in opened
    )
