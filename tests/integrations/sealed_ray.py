"""Runs a script that starts Ray, which asks cloud metadata addresses unless it is kept from it.

Each measure is needed: usage statistics that are switched off still look for a cloud, unless the
bootstrap file exists, and the search for the node's address names a public server.
"""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

_NAMESPACE = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_LAUNCHER = """
import runpy, socket, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"], socket.if_nameindex()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_sealed(script, *arguments):
    """Returns all that the script printed."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray")
    try:
        subprocess.run([*_NAMESPACE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a network namespace of its own")
    # Not tmp_path, which is too long for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "TPU_"))
        }
        env |= {
            "HOME": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command = [*_NAMESPACE, sys.executable, "-c", _LAUNCHER, script, *arguments]
        output = Path(home, "output")
        with output.open("w") as sink:
            process = subprocess.Popen(
                command, env=env, cwd=home, stdout=sink, stderr=sink, start_new_session=True
            )
        try:
            assert process.wait(timeout=500) == 0, output.read_text()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return output.read_text()
