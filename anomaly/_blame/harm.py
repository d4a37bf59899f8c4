"""Which of the ledger's findings is harm, and which of its trails is to blame."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import get_args

from torch import Tensor

from .._module_tree import traced_roots
from .._native.extension import native
from .._native.records import Finding, Site, Source, Trail
from .places import place_of

COLLAPSED_SCALE = 1e-4
_SUSPICION = {source: rank for rank, source in enumerate(get_args(Source))}


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    trail: Trail


def gravest(findings: Iterable[Finding], check_inf: bool = True) -> Verdict | None:
    """Findings come in order of gravity. Among those of one sort, the earliest accident wins."""
    for _, alike in groupby(findings, key=lambda finding: finding.victim):
        verdicts = [
            Verdict(finding, trail)
            for finding in alike
            for trail in finding.value.trails
            if (check_inf or trail.kind == "NaN") and _counts(finding, trail)
        ]
        if verdicts:
            return min(verdicts, key=_blamelessness)
    return None


def _blamelessness(verdict: Verdict) -> tuple[int, bool, int]:
    trail = verdict.trail
    return -_SUSPICION[trail.source], trail.kind != "NaN", trail.origin.order if trail.origin else 0


def _counts(finding: Finding, trail: Trail) -> bool:
    if finding.victim == "function":
        return trail.kind == "NaN" and trail.source != "ignored" and not is_left_to_scaler(trail)
    if finding.victim in ("loss", "gradient", "result"):
        return not is_left_to_scaler(trail)
    if finding.victim == "buffer":
        return trail.computed and trail.source != "ignored"
    return True


def loss_scale(site: Site | None) -> float | None:
    scaler = site.scaler() if site and site.scaler else None
    return None if scaler is None else float(scaler.get_scale())


def is_left_to_scaler(trail: Trail) -> bool:
    scale = loss_scale(_overflow_site(trail))
    return scale is not None and scale >= COLLAPSED_SCALE


def _overflow_site(trail: Trail) -> Site | None:
    """The site in a scaled pass at which the value may have begun, if there is one."""
    if trail.source == "outside" and trail.writer and trail.writer.actor == "collective":
        return trail.writer  # another rank's overflow
    if trail.origin is None:
        return None
    site = trail.origin.site
    if site.scaler and (site.within is None or place_of(site).phase != "forward"):
        return site
    # A node that overflows beside a mask cannot be told from one that the mask spoiled.
    if trail.origin.kind == "-Inf" or trail.source == "constant":
        first_change = next(
            (hop for hop in trail.hops() if hop.kind != "-Inf" or hop.site.actor == "node"), None
        )
        if first_change and first_change.site.actor == "node":
            return first_change.site
    return None


def spoiled_buffers() -> list[Finding]:
    """Those that an op has spoiled since the last call. The ledger has been settled."""
    storages = native.take_spoiled()
    return list(_buffers_in(set(storages))) if storages else []


def _buffers_in(storages: set[int]) -> Iterator[Finding]:
    for root in traced_roots():
        for buffer in root.buffers():
            was_spoiled = any(storage in storages for storage, _, _ in native.extents(buffer))
            if was_spoiled and not _is_additive_mask(buffer):
                for value in native.values_in([buffer]):
                    yield Finding("buffer", value, buffer)


def _is_additive_mask(buffer: Tensor) -> bool:
    """Zeros and -Inf, as a cast of -1e9 to float16 gives."""
    nan, positive_inf, negative_inf, largest = native.tally([buffer])[0]
    return not (nan or positive_inf or largest) and negative_inf < buffer.numel()
