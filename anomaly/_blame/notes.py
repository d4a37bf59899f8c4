"""The sentences that qualify a report, or go with an error in backward."""

import traceback
from collections.abc import Iterator

from .._frames import frames_of, is_in_torch, user_frame_of
from .._native.records import Finding, Scene, Site, Stack, Trail
from .._report.wording import location
from .harm import COLLAPSED_SCALE, loss_scale
from .places import place_of

_UNSEEN_WRITERS = {
    "allocation": "The memory came from {op}{at}, and no op that could be seen wrote this value: "
    "it was read before it was filled, or an extension's kernel filled it.",
    "collective": "The value arrived through {op}{at}, so it began on another rank. "
    "That rank's own report names the line.",
    "capture": "A CUDA graph, captured{at}, wrote this value. Run without the graph to see inside.",
    "literal": "The tensor was made from Python's numbers{at}.",
}


def torch_sentence(returned: Finding) -> str:
    """Word for word as torch's mode says it, for the scripts and the people that search for it."""
    assert returned.function
    name, position = returned.function.name, returned.position
    return f"Function '{name}' returned nan values in its {position}th output."


def notes_on(trail: Trail, stack: Stack, scene: Scene | None) -> Iterator[str]:
    site = trail.origin.site if trail.origin else None
    if trail.source == "untraced":
        yield "It was computed while the detector was off. Run the forward pass under it too."
    if trail.source == "ignored":
        yield "The value was made inside anomaly.ignore(), but did not stay harmless outside."
    if trail.source == "outside" and trail.writer and trail.writer.actor in _UNSEEN_WRITERS:
        yield _UNSEEN_WRITERS[trail.writer.actor].format(op=trail.writer.name, at=_at(trail.writer))
    elif trail.writer and site and _at(trail.writer) not in ("", _at(site)):
        yield f"The non-finite constant that this op was given was written{_at(trail.writer)}."
    if site is None:
        return
    if site.actor == "node" and not site.stack:
        yield (
            "The forward call that created this function was not traced, so the line is that of "
            "the backward call. Run the forward pass under the detector too."
        )
    if site.actor == "function":
        yield f"{site.name} wrote this value by means that are no torch op, such as its own kernel."
    if site.actor == "region" or _runs_graph(stack):
        yield (
            "This is a region that torch.compile made, and the line is where that begins. To see "
            'inside, run it after torch.compiler.set_stance("force_eager").'
        )
    scale = loss_scale(site)
    if scale is not None and scale < COLLAPSED_SCALE:
        yield f"GradScaler's scale has fallen to {scale:.3g}, so no scale will cure this."
    if scene and scene.first is None and trail.source == "accident":
        yield (
            "The tensors were gone by the time that the device was read, so their values are not "
            'known. Guard and raise_on="any" look at once.'
        )


def _runs_graph(stack: Stack) -> bool:
    return any(is_in_torch(call, "_dynamo") for call in stack) and any(
        call.code.co_filename.startswith("<eval_with_key>")
        or is_in_torch(call, "_functorch", "_aot_autograd")
        for call in stack
    )


def _at(site: Site) -> str:
    frame = user_frame_of(place_of(site).stack)
    return f" at {location(frame)}" if frame else ""


def formatted(stack: Stack) -> list[str]:
    """One string for each frame, as torch keeps a forward traceback."""
    return traceback.format_list(
        [
            (frame.file, frame.line, frame.function.rpartition(".")[2], frame.source)
            for frame in frames_of(stack)
        ]
    )


def forward_traceback(failed: Site) -> str:
    opening = f"Error detected in {failed.name}."
    if not failed.stack:
        return f"{opening} Its forward call was not traced: run that under the detector too."
    place = place_of(failed)
    parts = [
        f"{opening} Traceback of forward call that caused the error:\n",
        *formatted(place.stack),
    ]
    for call in place.grad_calls:
        parts += [
            "It was created when that call's result was differentiated here:\n",
            *formatted(call),
        ]
    return "".join(parts).rstrip()
