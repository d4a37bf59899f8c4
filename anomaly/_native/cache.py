"""Where builds are kept between runs."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from .errors import BuildError


def preferred_folder() -> Path:
    if chosen := os.environ.get("ANOMALY_CACHE_DIR"):
        return _expand(chosen)
    return _expand(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "anomaly"


def readable_folders() -> list[Path]:
    """The folders that may hold an earlier build. Creates nothing."""
    folders = [preferred_folder()]
    with suppress(OSError):
        if _is_private(fallback := _fallback_folder()):
            folders.append(fallback)
    return folders


def writable_folder() -> Path:
    """The preferred folder or, where that is read-only, a private one among the temporary files."""
    preferred = preferred_folder()
    try:
        preferred.mkdir(parents=True, exist_ok=True)
        _try_writing(preferred)
    except OSError as error:
        reason = error.strerror
    else:
        return preferred

    with suppress(OSError):
        fallback = _fallback_folder()
        fallback.mkdir(mode=0o700, exist_ok=True)
        if _is_private(fallback):
            _try_writing(fallback)
            return fallback
    raise BuildError(
        f"anomaly cannot write to its cache, {preferred} ({reason}), nor to a private temporary "
        "folder. Set ANOMALY_CACHE_DIR to a folder that you can write to."
    )


def _expand(path: str) -> Path:
    # Path.expanduser raises for a user with no home, which is common in containers.
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def _fallback_folder() -> Path:
    if not hasattr(os, "geteuid"):
        raise OSError("folders have no owner to check on this platform")
    return Path(tempfile.gettempdir()) / f"anomaly-cache-{os.geteuid()}"


def _is_private(folder: Path) -> bool:
    # Anyone can create this name, and we run the code that we find under it.
    status = folder.lstat()
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not shared


def _try_writing(folder: Path) -> None:
    tempfile.TemporaryFile(dir=folder).close()
