"""Compiles csrc/ as the real build does, with warnings as errors and no output."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from anomaly._native.builder import job_count
from anomaly._native.flags import compile_flags
from anomaly._native.sources import CSRC, Sources
from anomaly._native.toolchain import Compiler

# Structs here give defaults for the members that an initializer leaves out.
STRICT = ["-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Werror", "-fsyntax-only"]


def main() -> int:
    compiler = Compiler.require()
    command = [*compiler.command, *compile_flags(compiler, CSRC), *STRICT, "-x", "c++", "-"]

    def is_clean(unit: str) -> bool:
        return subprocess.run(command, input=unit, text=True, check=False).returncode == 0

    with ThreadPoolExecutor(job_count()) as pool:
        clean = list(pool.map(is_clean, Sources.read(CSRC).units().values()))
    print(f"{sum(clean)} of {len(clean)} C++ units compile without warnings")
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
