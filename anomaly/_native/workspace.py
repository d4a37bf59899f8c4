"""A folder of object files that one build at a time may use."""

import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

logger = logging.getLogger("anomaly")

# Seconds to wait for another build. Beyond them its process is taken to be suspended or stuck.
PATIENCE = 300.0
_POLL_INTERVAL = 0.05


@dataclass(frozen=True)
class Workspace:
    folder: Path
    # Compilers inherit these descriptors. Those that outlive a killed build then hold the lock for
    # as long as they can still write to the folder.
    locks: tuple[int, ...] = ()


@contextmanager
def claim(folder: Path) -> Iterator[Workspace]:
    """Locks `folder`, or gives a throwaway folder beside it if the lock is not to be had.

    The lock is the operating system's, so a killed process cannot leave it behind.
    """
    import fcntl  # Not on Windows, where importing this module must still work.

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        if _acquire(lock.fileno()):
            try:
                yield Workspace(folder, (lock.fileno(),))
            finally:
                # Closing is not enough if a forked child or a compiler's daemon has a copy.
                fcntl.flock(lock, fcntl.LOCK_UN)
            return
    with tempfile.TemporaryDirectory(dir=folder.parent) as throwaway:
        yield Workspace(Path(throwaway))


def _acquire(descriptor: int) -> bool:
    import fcntl

    deadline = time.monotonic() + PATIENCE
    announced = False
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not announced:
                logger.warning("anomaly: waiting for another process to build the extension")
                announced = True
            time.sleep(_POLL_INTERVAL)
        except OSError:
            return False  # Some cluster file systems have no locks.
        else:
            return True
    return False
