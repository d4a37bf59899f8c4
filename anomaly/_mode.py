"""The mode: one stack of settings for the whole process, of which the innermost is in force."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any

from . import _native, _torch
from ._decorate import F, decorate
from ._errors import AnomalyError
from ._options import OnAnomaly, Options, RaiseOn, require_bool
from ._report.data import Report
from .callbacks._dispatch import CallbackLike, warn_of_trouble

if TYPE_CHECKING:
    from ._tracing.policy import Policy


@dataclass(eq=False)
class _Setting:
    policy: Policy | None  # None is off
    scoped: bool = True  # by a `with` block. Otherwise the next plain call replaces it.


_settings: list[_Setting] = []
_lock = threading.RLock()


def _setting_for(options: Options | None, collected: list[Report] | None = None) -> _Setting:
    if options is None:
        return _Setting(None)
    from ._tracing.policy import Policy  # builds the extension, so not before it is wanted

    return _Setting(Policy(options, collected))


def _change(added: list[_Setting], removed: list[_Setting]) -> None:
    """Threads leave their blocks in any order, so each takes out its own settings only."""
    with _lock:
        _settings[:] = [each for each in _settings if each not in removed] + added
        policy = _settings[-1].policy if _settings else None
        if policy or any(each.policy for each in (*removed, *_settings)):
            from ._tracing.switch import switch_to

            switch_to(policy)
    for setting in removed:
        if setting.policy and setting not in added:
            setting.policy.callbacks.finish()
    for setting in added:
        if setting.policy:
            setting.policy.callbacks.start()


def _unscoped_above(position: int) -> list[_Setting]:
    above = _settings[position:]
    scoped = (index for index, setting in enumerate(above) if setting.scoped)
    return above[: next(scoped, None)]


def _conclude(setting: _Setting, error: BaseException | None) -> None:
    policy = setting.policy
    if policy and policy.options.check_nan:
        from ._tracing import forward, uncaught

        if error is None:
            forward.judge_leftovers(policy)
        else:
            uncaught.annotate(error)
            forward.drop_leftovers()


@_torch.uncompiled
def _leave(setting: _Setting, error: BaseException | None) -> None:
    if setting not in _settings:  # in a forked child
        return
    try:
        _conclude(setting, error)
    finally:
        with _lock:
            _change([], [setting, *_unscoped_above(_settings.index(setting) + 1)])


class detect_anomaly:
    """Finds where a NaN or Inf began, in forward, backward and the optimizer step.

    Use it as a context manager, or as a decorator: `@detect_anomaly()`.

    Args:
        check_nan: False scans nothing, and only adds forward tracebacks to errors in backward.
        check_inf: False lets Inf pass, and reports it only as the origin of a NaN.
        raise_on: "harm" reports a value that reaches the loss, a gradient, a parameter, a buffer
            or the output at inference. "backward" adds any NaN that a backward function returns,
            as torch does. "any" adds each op that makes a non-finite value by accident.
        on_anomaly: "raise" an AnomalyError, or "warn" once for each line and go on.
        callbacks: `anomaly.callbacks.Callback`s, or functions that take a report.
    """

    def __init__(
        self,
        check_nan: bool = True,
        *,
        check_inf: bool = True,
        raise_on: RaiseOn = "backward",
        on_anomaly: OnAnomaly = "raise",
        callbacks: Iterable[CallbackLike] = (),
        **unknown: Any,
    ) -> None:
        self._options = Options.checked(
            unknown,
            check_nan=check_nan,
            check_inf=check_inf,
            raise_on=raise_on,
            on_anomaly=on_anomaly,
            callbacks=callbacks,
        )
        self._entered: list[_Setting] = []

    @_torch.uncompiled
    def __enter__(self) -> None:
        setting = _setting_for(self._options)
        _change([setting], [])
        self._entered.append(setting)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _leave(self._entered.pop(), error)

    def __call__(self, function: F) -> F:
        return decorate(function, lambda: self)


class set_detect_anomaly:
    """Switches the mode on or off, from now on or for a `with` block. See `detect_anomaly`."""

    @_torch.uncompiled
    def __init__(
        self,
        mode: bool,
        check_nan: bool = True,
        *,
        check_inf: bool = True,
        raise_on: RaiseOn = "backward",
        on_anomaly: OnAnomaly = "raise",
        callbacks: Iterable[CallbackLike] = (),
        **unknown: Any,
    ) -> None:
        require_bool("mode", mode)
        options = Options.checked(
            unknown,
            check_nan=check_nan,
            check_inf=check_inf,
            raise_on=raise_on,
            on_anomaly=on_anomaly,
            callbacks=callbacks,
        )
        self._setting = _setting_for(options if mode else None)
        self._setting.scoped = False
        with _lock:
            self._replaced = [each for each in _settings[-1:] if not each.scoped]
            _change([self._setting], self._replaced)

    @_torch.uncompiled
    def __enter__(self) -> None:
        with _lock:
            self._setting.scoped = True
            _change([*self._replaced, self._setting], [self._setting])
            self._replaced = []

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _leave(self._setting, error)


def is_anomaly_enabled() -> bool:
    """Whether the mode is on. Torch's own flag is separate, and stays as it is."""
    return any(setting.policy for setting in _settings[-1:])


@contextmanager
def collecting() -> Iterator[list[Report]]:
    """Traces as raise_on="harm" does, but only appends each report to the list."""
    reports: list[Report] = []
    setting = _setting_for(Options(raise_on="harm"), reports)
    _change([setting], [])
    try:
        yield reports
    except BaseException as error:
        _leave(setting, error)
        raise
    _leave(setting, None)


def count_steps_from(step: int) -> None:
    """For a mode that was switched on in mid-run."""
    from ._tracing.steps import steps

    steps.first = step - steps.taken


@atexit.register
def _switch_off_at_exit() -> None:
    try:
        for setting in _settings[-1:]:
            _conclude(setting, None)
    except AnomalyError as error:
        warn_of_trouble(str(error))
    finally:
        _change([], list(_settings))


def _switch_off_in_child() -> None:
    # The callbacks belong to the parent, and are not told.
    global _lock
    _lock = threading.RLock()
    was_on = is_anomaly_enabled()
    _settings.clear()
    if was_on and _native.loaded():
        from ._tracing.switch import switch_to

        switch_to(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_switch_off_in_child)
