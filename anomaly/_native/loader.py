"""Gets the extension loaded: a prebuilt binary, a cached one, or else lock, look again, build."""

import importlib.util
import logging
import sys
from contextlib import suppress
from dataclasses import asdict
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from . import cache, workspace
from .builder import Builder
from .errors import BuildError
from .flags import MODULE_NAME
from .sources import Sources
from .stamp import Stamp
from .store import Store
from .toolchain import Compiler

logger = logging.getLogger("anomaly")

PREBUILT = Path(__file__).resolve().with_name("prebuilt")


class Loader:
    """Loads the extension made from `source_root`. Creating one imports torch, as loading needs."""

    def __init__(self, source_root: Path, prebuilt: Path = PREBUILT) -> None:
        self._sources = Sources.read(source_root)
        self._stamp = Stamp.current(self._sources)
        self._prebuilt = Store(prebuilt)

    def load(self) -> ModuleType:
        if module := self._import_existing():
            return module
        try:
            return self._build_and_import()
        except BuildError as error:
            for note in self._prebuilt_mismatches():
                error.add_note(note)
            raise
        except OSError as error:
            raise BuildError(
                f"anomaly could not build its extension: {error}. If the cache is full or belongs "
                "to another user, set ANOMALY_CACHE_DIR to a folder that you can write to."
            ) from error

    def describe(self) -> dict[str, Any]:
        compiler = Compiler.find()
        binary = next(iter(self._binaries()), None)
        return {
            "stamp": asdict(self._stamp),
            "compiler": str(compiler) if compiler else None,
            "sources": str(self._sources.root),
            "cache": str(cache.preferred_folder()),
            "binary": str(binary) if binary else None,
            "built": binary is not None,
            "prebuilt": binary is not None and binary.is_relative_to(self._prebuilt.root),
        }

    def _binaries(self) -> list[Path]:
        # Changing the compiler asks for a new build. With none at hand, any binary will do.
        compiler = Compiler.find()
        binaries = self._prebuilt.find(self._stamp)
        for folder in cache.readable_folders():
            binaries += Store(folder).find(self._stamp, compiler)
        return binaries

    def _import_existing(self) -> ModuleType | None:
        for binary in self._binaries():
            # One made on another machine may need a newer libstdc++, which a build here mends.
            with suppress(ImportError):
                return _import(binary)
        return None

    def _build_and_import(self) -> ModuleType:
        builder = Builder(self._sources, self._stamp)
        folder = cache.writable_folder()
        with workspace.claim(folder / "objects" / builder.objects_key()) as claimed:
            if module := self._import_existing():
                return module
            logger.warning(
                "anomaly: building the extension for torch %s in %s (once, about a minute)",
                self._stamp.torch,
                folder,
            )
            binary = Store(folder).add(builder.build(claimed), self._stamp, builder.compiler)
        try:
            return _import(binary)
        except ImportError as error:
            raise BuildError(_explain_import_failure(error, builder.compiler, folder)) from error

    def _prebuilt_mismatches(self) -> list[str]:
        return [
            f"The binary that was built ahead does not fit: its {field} is {built}, "
            f"and this one's is {getattr(self._stamp, field)}."
            for stamp in self._prebuilt.stamps()
            for field, built in asdict(stamp).items()
            if built != getattr(self._stamp, field)
        ]


def _import(binary: Path) -> ModuleType:
    name = f"{__package__}.{MODULE_NAME}"
    loader = ExtensionFileLoader(name, str(binary))
    spec = importlib.util.spec_from_file_location(name, binary, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    sys.modules[name] = module
    return module


def _explain_import_failure(error: ImportError, compiler: Compiler, folder: Path) -> str:
    if "failed to map segment" in str(error):
        advice = (
            f"{folder} is probably on a file system mounted noexec. "
            "Set ANOMALY_CACHE_DIR to a folder elsewhere."
        )
    else:
        advice = (
            f"{compiler} probably targets another C++ library than the one that torch loaded, as "
            "when the system's compiler meets conda's Python. Set CXX to this environment's own "
            f"compiler. If torch's files were changed in place, delete {folder} instead."
        )
    return f"anomaly built its extension, but cannot load it.\n\n  {error}\n\n{advice}"
