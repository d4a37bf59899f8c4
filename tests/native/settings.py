"""Prints one of the Makefile's settings that depend on the Python environment."""

import importlib.metadata
import shlex
import sys

from anomaly._native.toolchain import include_folders, torch_folder


def nvrtc() -> str:
    """What the package would load. Beside a CPU build of torch, that is the dev extra's."""
    import torch

    from anomaly._native.cuda import find_nvrtc

    version = torch.version.cuda or importlib.metadata.version("nvidia-cuda-nvrtc")
    return find_nvrtc(int(version.split(".")[0])) or sys.exit(f"Found no NVRTC {version}.")


def torch_flags() -> str:
    includes = [f"-isystem{folder}" for folder in include_folders()]
    return shlex.join(["-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS", *includes])


def torch_libraries() -> str:
    folder = torch_folder() / "lib"
    return shlex.join([f"-L{folder}", f"-Wl,-rpath,{folder}", "-ltorch_cpu", "-lc10"])


if __name__ == "__main__":
    settings = {"nvrtc": nvrtc, "torch-flags": torch_flags, "torch-libraries": torch_libraries}
    print(settings[sys.argv[1]]())
