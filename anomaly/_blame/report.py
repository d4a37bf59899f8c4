"""Builds the report for a verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import torch
from torch import nn

from .._causes import diagnose
from .._causes.clues import Clues, Operand
from .._facts import facts_of
from .._frames import excerpt_around, frames_of, here, user_frame_of
from .._module_tree import (
    ModuleNames,
    modules_around,
    modules_in,
    name_of_memory,
    name_of_tensor,
    traced_roots,
)
from .._native import records
from .._native.extension import native
from .._native.records import Evidence, Index, Scene, Site, Trail
from .._report.data import Harm, Hop, Input, Origin, Phase, Report, user_frame
from .harm import Verdict, loss_scale
from .notes import notes_on
from .places import Place, place_of

_PHASE_BY_SOURCE: dict[records.Source, Phase] = {"outside": "input", "untraced": "unknown"}


@dataclass(frozen=True)
class Circumstances:
    """What the caller knows and the ledger does not."""

    step: int | None = None
    name: str | None = None  # of the victim
    notes: Sequence[str] = ()
    # For an origin in the optimizer step that has just ended.
    state_at: Callable[[Index | None], list[Evidence]] | None = None
    hyperparameters: dict[str, object] = field(default_factory=dict)


def build_report(verdict: Verdict, circumstances: Circumstances) -> Report:
    return _Builder(verdict, circumstances).build()


class _Builder:
    def __init__(self, verdict: Verdict, circumstances: Circumstances) -> None:
        self.finding, self.trail, self.given = verdict.finding, verdict.trail, circumstances
        self.names = ModuleNames()
        self.site = _site_to_name(self.trail)
        self.place = place_of(self.site) if self.site else Place("input", ())
        self.root = next(iter(modules_in(self.place.stack)), None)
        self.roots: list[nn.Module] = traced_roots()
        self.scene = self._examine_origin()

    def build(self) -> Report:
        origin, harm, path = self._origin(), self._harm(), self._path()
        return Report(
            origin=origin,
            harm=harm,
            step=self.given.step,
            rank=self._rank(),
            path=path,
            cause=diagnose(self._clues(origin, harm, path)),
            notes=(*self.given.notes, *notes_on(self.trail, self.place.stack, self.scene)),
            unchecked=native.unchecked(),
            modules=() if self.root is None else modules_around(self.root, origin.module),
        )

    def _examine_origin(self) -> Scene | None:
        if self.trail.origin is None:
            return None
        scene = self.trail.origin.examine()
        if self.given.state_at and self.trail.origin.site.actor == "step":
            return scene._replace(operands=(*scene.operands, *self.given.state_at(scene.first)))
        return scene

    def _origin(self) -> Origin:
        phase = _PHASE_BY_SOURCE.get(self.trail.source, self.place.phase)
        frames = frames_of(self.place.stack)
        line_to_fix = user_frame(frames)
        origin = Origin(
            phase=phase,
            op=self.site.name if self.site else "",
            module=self.names.of(self.place.stack),
            frames=frames,
            kind=self.trail.kind,
            grad_calls=tuple(frames_of(call) for call in self.place.grad_calls),
            excerpt=excerpt_around(line_to_fix) if line_to_fix else (),
        )
        if self.trail.origin is None or self.scene is None:
            seen = self.finding.value.examine()
            return replace(origin, tensor=facts_of(seen), name=self._name_of(seen))
        origin = replace(origin, kind=self.trail.origin.kind)
        culprit = self.trail.origin.culprit
        if phase in ("input", "unknown") and culprit is not None:
            given = self.scene.operands[culprit]
            return replace(
                origin,
                kind=origin.kind if origin.kind in given.kinds else given.kinds[0],
                tensor=facts_of(given),
                name=self._name_of(given) or self._name_of(self.scene),
            )
        inputs = tuple(self._input(operand) for operand in self.scene.operands if operand.name)
        return replace(
            origin, tensor=facts_of(self.scene), name=self._name_of(self.scene), inputs=inputs
        )

    def _input(self, operand: Evidence) -> Input:
        assert self.trail.origin
        is_single = operand.sample is None or not operand.sample.shape
        lines_up = self.trail.origin.pointwise or is_single
        return Input(operand.name, operand.value if lines_up else None, facts_of(operand))

    def _name_of(self, seen: Scene | Evidence) -> str | None:
        return name_of_memory(seen.sample.extent, self.roots) if seen.sample else None

    def _harm(self) -> Harm:
        finding, name = self.finding, self.given.name
        if finding.function:
            name = finding.function.name
        elif finding.owner is not None:
            name = name_of_tensor(finding.owner, self.roots) or name
        elif finding.victim == "op" and self.site:
            name = self.site.name
        tensor = facts_of(finding.value.examine())
        return Harm(finding.victim, self.trail.kind, name, here(), tensor, self.trail.cut)

    def _path(self) -> tuple[Hop, ...]:
        def hop_of(hop: records.Hop) -> Hop:
            stack = place_of(hop.site).stack
            frame, module = user_frame_of(stack), self.names.of(stack)
            return Hop(hop.kind, hop.site.name, frame, module, hop.given, hop.cut_before)

        return tuple(hop_of(hop) for hop in self.trail.hops())

    def _rank(self) -> int | None:
        writer = self.trail.writer
        elsewhere = self.trail.source == "outside" and writer and writer.actor == "collective"
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return torch.distributed.get_rank() if distributed and not elsewhere else None

    def _clues(self, origin: Origin, harm: Harm, path: tuple[Hop, ...]) -> Clues:
        scene = self.scene or self.finding.value.examine()
        writer = self.trail.writer
        in_torch = takewhile(lambda frame: frame.library, reversed(origin.frames))
        return Clues(
            op=origin.op,
            actor=self.site.actor if self.site else "op",
            phase=origin.phase,
            source=self.trail.source,
            kind=origin.kind or harm.kind,
            dtype=scene.sample.dtype if scene.sample else None,
            shape=scene.sample.shape if scene.sample else (),
            counts=scene.counts,
            index=scene.first,
            pointwise=bool(self.trail.origin and self.trail.origin.pointwise),
            operands=tuple(_operand_of(each) for each in scene.operands),
            harm=harm,
            path=path,
            callers=tuple(frame.function for frame in in_torch)[::-1],
            order=1 + len(origin.grad_calls),
            writer=(writer.actor, writer.name) if writer else None,
            loss_scale=loss_scale(self.site),
            name=origin.name,
            hyperparameters=self.given.hyperparameters,
        )


def _site_to_name(trail: Trail) -> Site | None:
    return trail.origin.site if trail.origin else trail.writer


def _operand_of(seen: Evidence) -> Operand:
    dtype, shape = seen.sample[:2] if seen.sample else (None, ())
    return Operand(seen.name, dtype, shape, seen.kinds, seen.value, seen.largest, seen.values)
