"""A bad step in one file, to be run again in another process. docs/guard.md gives its layout."""

import itertools
import json
import os
import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from .._report.data import Report
from ..callbacks._logdir import LogDirectory, PathLike
from .packing import pack, unpack
from .randomness import RandomState
from .recording import MicroBatch, Recording
from .roster import Roster, held_in, is_in_model

FORMAT = 1
_MARK = "anomaly bundle"
_PATTERN = "bundle-*.pt"


def save(folder: Path, limit: int, report: Report, recording: Recording, roster: Roster) -> Report:
    """Returns the report with the bundle's path, or with a note on why there is none."""
    folder = LogDirectory(folder).create()
    if len(list(folder.glob(_PATTERN))) >= limit:
        note = f"No bundle was saved: {folder} holds {limit}. Delete some, or raise max_bundles."
        return replace(report, notes=(*report.notes, note))

    lost: set[str] = set()
    micro_batches = [_pack_micro_batch(each, lost) for each in recording.micro_batches]
    tensors = dict(zip(roster.names, roster.parameters, strict=True)) | roster.buffers()
    tensors |= recording.buffers.values()
    whole = {name: t for name, t in tensors.items() if not hasattr(t, "to_local")}
    notes = list(report.notes)
    if lost:
        notes.append(f"The bundle has None in place of each {' and '.join(sorted(lost))}.")
    if len(whole) < len(tensors):
        notes.append("The bundle has no sharded weights. Load a checkpoint before replaying it.")

    path = _free_path(folder, report)
    report = replace(report, bundle=str(path), notes=tuple(notes))
    bare = _bare_names(roster)
    contents = {
        "kind": _MARK,
        "format": FORMAT,
        "torch": str(torch.__version__),
        "report": json.dumps(report.to_dict()),
        "weights": {bare(name): t.detach() for name, t in whole.items() if is_in_model(name)},
        "training": {bare(f"{name}."): m.training for name, m in roster.modules.items()},
        "micro_batches": micro_batches,
    }
    _write_atomically(contents, path)
    return report


def load_report(path: PathLike) -> Report:
    """Raises ValueError if the file is cut short, is no bundle or is from a later release."""
    return _load(Path(path))[1]


def restore(
    path: Path, roster: Roster, function: Callable[..., Any]
) -> tuple[Report, list[MicroBatch]]:
    """Puts the model as it was before the step. Returns the saved report and the micro-batches."""
    contents, report = _load(path)
    device = roster.accelerators[0] if roster.accelerators else torch.device("cpu")
    try:
        micro_batches = [
            _unpack_micro_batch(each, function, roster, device)
            for each in contents["micro_batches"]
        ]
        weights, training = dict(contents["weights"]), dict(contents["training"])
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Copy it again.") from error
    _load_weights(weights, roster, path)
    bare = _bare_names(roster)
    for name, module in roster.modules.items():
        module.training = training.get(bare(f"{name}."), module.training)
    return report, micro_batches


def _load(path: Path) -> tuple[dict[str, Any], Report]:
    with path.open("rb") as file:
        is_archive = file.read(2) in (b"PK", b"P", b"")
    foreign = f"{path} is not an anomaly bundle. A Guard saves those as {_PATTERN} in its logdir."
    if not is_archive:
        raise ValueError(foreign)
    try:
        contents = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ValueError(foreign) from None
    except Exception as error:
        raise ValueError(
            f"{path} is truncated or damaged, and cannot be read as a bundle. Copy it again."
        ) from error
    if not isinstance(contents, dict) or contents.get("kind") != _MARK:
        raise ValueError(foreign)
    version = contents.get("format")
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"{path} is a newer bundle, of format {version}, and this release of anomaly reads up "
            f"to {FORMAT}. Upgrade torch-anomaly."
        )
    try:
        return contents, Report.from_dict(json.loads(contents["report"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the report in {path} cannot be read: {error}") from error


def _load_weights(weights: dict[str, Tensor], roster: Roster, path: Path) -> None:
    """Changes nothing unless everything fits. Buffers may have grown, as caches do."""
    bare = _bare_names(roster)
    parameters = dict(zip(map(bare, roster.names), roster.parameters, strict=True))
    slots = {bare(slot.name): slot for slot in roster.slots}
    for name, saved in weights.items():
        if name not in parameters and name not in slots:
            problem = f"it has no {name}"
        elif name in parameters and parameters[name].shape != saved.shape:
            problem = f"its {name} is {list(parameters[name].shape)}, not {list(saved.shape)}"
        else:
            continue
        raise ValueError(
            f"The model does not fit {path}: {problem}. Build the one that was guarded."
        )
    for name, saved in weights.items():
        tensor = parameters[name] if name in parameters else held_in(slots[name])
        if tensor is None:
            device = roster.parameters[0].device if roster.parameters else "cpu"
            slots[name].table[slots[name].key] = saved.to(device, copy=True)
        else:
            tensor.data = saved.to(tensor.device, copy=True)


def _pack_micro_batch(micro_batch: MicroBatch, lost: set[str]) -> dict[str, Any]:
    random = micro_batch.random
    return {
        "args": pack(micro_batch.args, lost),
        "kwargs": pack(micro_batch.kwargs, lost),
        "autocast": micro_batch.autocast,
        "random": {
            "cpu": micro_batch.cpu_random,
            "accelerators": [[device.type, state] for device, state in random.accelerators],
            "generators": [[each.device.type, state] for each, state in random.generators],
            "python": pack(random.python, lost),
            "numpy": pack(random.numpy, lost),
        },
    }


def _unpack_micro_batch(
    packed: dict[str, Any], function: Callable[..., Any], roster: Roster, device: torch.device
) -> MicroBatch:
    random = packed["random"]
    accelerators = zip(roster.accelerators, random["accelerators"], strict=False)
    generators = zip(roster.generators, random["generators"], strict=False)
    state = RandomState(
        [(each, saved.clone()) for each, (kind, saved) in accelerators if each.type == kind],
        [(each, saved.clone()) for each, (kind, saved) in generators if each.device.type == kind],
        unpack(random["python"], device),
        unpack(random["numpy"], device),
    )
    autocast = {
        kind if kind == "cpu" else device.type: dtype for kind, dtype in packed["autocast"].items()
    }
    args, kwargs = unpack(packed["args"], device), unpack(packed["kwargs"], device)
    return MicroBatch(function, args, kwargs, random["cpu"].clone(), state, autocast)


def _bare_names(roster: Roster) -> Callable[[str], str]:
    """Names without what DDP and torch.compile add, so that a bundle fits the plain model."""
    added = {
        f"{name}.module".lstrip(".")
        for name, module in roster.modules.items()
        if isinstance(module, DistributedDataParallel | nn.DataParallel)
    }

    def bare(name: str) -> str:
        parts = name.lstrip(".").split(".")
        return ".".join(
            part
            for end, part in enumerate(parts, 1)
            if part != _torch.COMPILED_CHILD and ".".join(parts[:end]) not in added
        )

    return bare


def _free_path(folder: Path, report: Report) -> Path:
    stem = f"bundle-step{report.step}" + ("" if report.rank is None else f"-rank{report.rank}")
    paths = (folder / f"{stem}{f'-{n}' if n > 1 else ''}.pt" for n in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _write_atomically(contents: dict[str, Any], path: Path) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
