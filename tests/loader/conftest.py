from collections.abc import Iterator
from pathlib import Path

import pytest

from loader.tiny_project import TinyProject


@pytest.fixture
def project(tmp_path: Path) -> Iterator[TinyProject]:
    # The space and the dollar sign must survive both ninja and the shell.
    project = TinyProject(tmp_path / "a $folder")
    yield project
    project.stop_processes()
