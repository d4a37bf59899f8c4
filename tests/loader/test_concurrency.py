"""Builds that overlap, die or get stuck."""

import pytest

from loader.tiny_project import BUILDING, finish


@pytest.mark.slow
def test_eight_processes_build_once(project):
    first = project.start_held_build()
    others = [project.start() for _ in range(7)]
    for process in others:
        assert "waiting for another process" in process.stderr.readline()
    project.release()

    assert BUILDING in finish(first)
    assert [finish(process) for process in others] == [""] * 7


def test_a_killed_build_is_taken_over_once_its_compilers_end(project):
    killed = project.start_held_build()
    killed.kill()
    killed.wait()

    successor = project.start()
    assert "waiting for another process" in successor.stderr.readline()
    project.release()
    finish(successor)


def test_a_stuck_build_is_not_waited_for_for_ever(project):
    stuck = project.start_held_build()
    impatient = project.start("workspace.PATIENCE = 0.2")
    assert "waiting for another process" in impatient.stderr.readline()
    assert BUILDING in impatient.stderr.readline()
    project.release()
    finish(impatient)
    finish(stuck)


def test_a_file_system_without_locks_still_builds(project):
    project.load("""
import errno, fcntl
def flock(*arguments): raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = flock
""")
