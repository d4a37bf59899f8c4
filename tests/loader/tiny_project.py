"""A source tree that builds in a second, and real processes that load it with the real loader."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from anomaly._native.toolchain import Compiler

TIMEOUT = 180
BUILDING = "building the extension"

MODULE = """\
#include <Python.h>
#include "scan/answer.h"

// load() calls this.
static PyMethodDef methods[] = {
    {"defer_on_cpu", [](PyObject*, PyObject* flag) { return Py_NewRef(flag); }, METH_O}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods};

PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", answer());
  return module;
}
"""

PROGRAM = """\
import pathlib, sys, torch
from anomaly._native import BuildError, workspace
from anomaly._native.loader import Loader

{prelude}
try:
    print(Loader(pathlib.Path("csrc").absolute(), pathlib.Path("prebuilt")).load().answer)
except BuildError as error:
    print(error, *getattr(error, "__notes__", ()), sep="\\n")
    sys.exit(3)
"""

# Logs each call. While the file `hold` exists, the call that compiles scan/ stays running.
COMPILER = """\
#!/bin/sh
root={root}
echo "$*" >> "$root/calls"
case "$*" in *scan.unity.cpp*)
  while [ -e "$root/hold" ]; do touch "$root/held"; sleep 0.05; done
esac
exec {compiler} "$@"
"""


class TinyProject:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.cache = root / "cache"
        self.temporary = root / "tmp"
        self.temporary.mkdir(parents=True)
        self._processes: list[subprocess.Popen[str]] = []

        self.write("csrc/python/module.cpp", MODULE)
        self.write("csrc/scan/answer.h", "int answer();\n")
        self.set_answer("42")
        script = COMPILER.format(root=shlex.quote(str(root)), compiler=Compiler.require())
        self.compiler = self.write("compiler", script)
        self.compiler.chmod(0o755)

    def write(self, name: str, text: str) -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def set_answer(self, expression: str) -> Path:
        code = f"int undefined();\nint answer() {{ return {expression}; }}\n"
        return self.write("csrc/scan/answer.cpp", code)

    def start(
        self, prelude: str = "", launcher: Sequence[str] = (), **environment: str
    ) -> subprocess.Popen[str]:
        usual = {
            "ANOMALY_CACHE_DIR": str(self.cache),
            "CXX": shlex.quote(str(self.compiler)),
            "TMPDIR": str(self.temporary),
        }
        process = subprocess.Popen(
            [*launcher, sys.executable, "-c", PROGRAM.format(prelude=prelude)],
            cwd=self.root,
            env=os.environ | usual | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._processes.append(process)
        return process

    def start_held_build(self) -> subprocess.Popen[str]:
        """Starts a build, and returns once it is stuck in the compiler until `release`."""
        self.write("hold", "")
        process = self.start()
        deadline = time.monotonic() + TIMEOUT
        while not (self.root / "held").exists():
            assert process.poll() is None, process.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return process

    def release(self) -> None:
        (self.root / "hold").unlink(missing_ok=True)

    def load(self, prelude: str = "", *, answer: int = 42, **options) -> str:
        """Loads in a new process, checks the module's answer, and returns what was logged."""
        return finish(self.start(prelude, **options), answer)

    def fail(self, prelude: str = "", **options) -> str:
        """Loads in a new process, and returns the BuildError that must come of it."""
        process = self.start(prelude, **options)
        message, log = process.communicate(timeout=TIMEOUT)
        assert process.returncode == 3, log
        return message

    def take_compiler_calls(self) -> list[str]:
        calls = self.root / "calls"
        lines = calls.read_text().splitlines()
        calls.write_text("")
        return lines

    def stop_processes(self) -> None:
        self.release()
        for process in self._processes:
            with process:
                process.kill()


def finish(process: subprocess.Popen[str], answer: int = 42) -> str:
    output, log = process.communicate(timeout=TIMEOUT)
    assert (process.returncode, output) == (0, f"{answer}\n"), output + log
    return log


def pretend_torch(version: str) -> str:
    return f"torch.__version__ = {version!r}"
