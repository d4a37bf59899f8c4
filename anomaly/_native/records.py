"""What the extension hands to Python once something is wrong. See csrc/trace/value.h."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .._report.data import Kind, Victim

if TYPE_CHECKING:
    import torch

Actor = Literal[
    "op", "node", "sum", "function", "step", "region",
    "literal", "allocation", "collective", "transfer", "capture",
]  # fmt: skip
Source = Literal["ignored", "constant", "outside", "untraced", "accident"]  # rising in suspicion
Extent = tuple[int, int, int]  # a storage's address, and a range of its bytes
Index = tuple[int, ...]


class Call(NamedTuple):
    code: CodeType
    offset: int
    owner: Callable[[], Any] | None  # a weak reference to the module being called, or the scaler
    name: str | None = None  # of that module within the one that called it


Stack = tuple[Call, ...]  # outermost first; empty if it is not known


@dataclass(eq=False, slots=True)
class Site:
    name: str
    actor: Actor
    stack: Stack  # for a node, of the forward call that created it
    within: Site | None  # the backward function that was running
    scaler: Callable[[], Any] | None  # set in a scaled pass, and in GradScaler.scale
    pass_call: Stack  # for a running node, the call that started the backward pass
    node: Callable[[], torch.autograd.graph.Node | None] | None


class Sample(NamedTuple):
    dtype: torch.dtype
    shape: Index
    device: str
    extent: Extent


class Evidence(NamedTuple):
    name: str  # empty for something that a backward formula read
    sample: Sample | None  # None for a number
    kinds: tuple[Kind, ...]
    value: float | None
    largest: float | None
    values: tuple[float, ...]
    first: Index | None
    counts: dict[Kind, int | None]
    last: Index | None = None


class Scene(NamedTuple):
    """A bad tensor looked at closely, with its op's operands if it is an origin's."""

    sample: Sample | None
    counts: dict[Kind, int | None]
    first: Index | None
    operands: tuple[Evidence, ...]
    last: Index | None


@dataclass(eq=False, slots=True)
class Origin:
    site: Site
    kind: Kind
    order: int
    pointwise: bool
    culprit: int | None  # the operand that brought the value in from outside
    examine: Callable[[], Scene]


@dataclass(eq=False, slots=True)
class Hop:
    site: Site
    kind: Kind
    given: tuple[Kind, ...]
    cut_before: int
    previous: Hop | None


@dataclass(eq=False, slots=True)
class Trail:
    kind: Kind
    source: Source
    computed: bool
    origin: Origin | None
    writer: Site | None
    last: Hop | None
    cut: int

    def hops(self) -> list[Hop]:
        hops, hop = [], self.last
        while hop:
            hops.append(hop)
            hop = hop.previous
        return hops[::-1]


@dataclass(eq=False, slots=True)
class Value:
    trails: tuple[Trail, ...]  # one for each kind that it holds, NaN first
    examine: Callable[[], Scene]


@dataclass(eq=False, slots=True)
class Finding:
    """A value that may have done harm."""

    victim: Victim
    value: Value
    owner: torch.Tensor | None = None  # the leaf, parameter or buffer
    function: Site | None = None  # the backward function that returned it
    position: int = 0
