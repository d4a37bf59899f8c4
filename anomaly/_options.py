"""The mode's options, checked as soon as they are given."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any, Literal, Self, get_args

from .callbacks._base import listed_callables
from .callbacks._dispatch import CallbackLike

RaiseOn = Literal["harm", "backward", "any"]
OnAnomaly = Literal["raise", "warn"]


def require_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        hint = " To decorate a function, write @detect_anomaly()." if callable(value) else ""
        raise TypeError(f"{name} must be True or False, not {value!r}.{hint}")


def _require_choice(name: str, value: object, choices: tuple[str, ...], hint: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.{hint}")


@dataclass(frozen=True)
class Options:
    check_nan: bool = True
    check_inf: bool = True
    raise_on: RaiseOn = "backward"
    on_anomaly: OnAnomaly = "raise"
    callbacks: Iterable[CallbackLike] = ()

    @classmethod
    def checked(cls, unknown: dict[str, Any], **given: Any) -> Self:
        valid = [field.name for field in fields(cls)]
        for name in unknown:
            guess = "".join(f" Did you mean {each}?" for each in get_close_matches(name, valid, 1))
            raise TypeError(
                f"There is no option {name!r}.{guess} The options are {', '.join(valid)}."
            )
        require_bool("check_nan", given["check_nan"])
        require_bool("check_inf", given["check_inf"])
        _require_choice("raise_on", given["raise_on"], get_args(RaiseOn))
        hint = " To skip bad steps, use anomaly.Guard." if given["on_anomaly"] == "skip" else ""
        _require_choice("on_anomaly", given["on_anomaly"], get_args(OnAnomaly), hint)
        given["callbacks"] = tuple(listed_callables(given["callbacks"], "callbacks"))
        return cls(**given)
