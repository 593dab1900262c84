"""The kinds of entry in the tables of other servers' options, which are in `trtllm_compat.py` and `vllm_compat.py`.

An option is an alias of a setting, translated into one, ignored with a notice, or refused. It is ignored if it only
concerns speed, memory, placement or statistics. It is refused if it would change answers, or promises an API that
steadylm lacks. `section.*` matches every key of a section that is not listed by itself.

To support an option, make it an alias, a translation, or a setting's name or key. Then run `scripts/generate`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from steadylm.config.settings import SettingType

NeutralValue = bool | int | float | str | tuple[str, ...] | None
"""The value or values that ask for what steadylm does anyway, and so are accepted silently. None if there is none."""


@dataclass(frozen=True, eq=False)
class UnsupportedOptions:
    """Options that are all ignored, or all refused, for the same reason."""

    refused: bool
    reason: str
    names: Mapping[str, NeutralValue]


def ignored(reason: str, *groups: Mapping[str, NeutralValue]) -> UnsupportedOptions:
    return UnsupportedOptions(False, reason, {name: value for group in groups for name, value in group.items()})


def refused(reason: str, *groups: Mapping[str, NeutralValue]) -> UnsupportedOptions:
    return UnsupportedOptions(True, reason, {name: value for group in groups for name, value in group.items()})


def names(words: str) -> dict[str, NeutralValue]:
    """Space-separated options that have no neutral value."""
    return dict.fromkeys(words.split())


def neutral(value: NeutralValue, words: str) -> dict[str, NeutralValue]:
    """Space-separated options that share a neutral value."""
    return dict.fromkeys(words.split(), value)


@dataclass(frozen=True)
class ValueRule:
    """Another server's values of an option that steadylm translates or refuses."""

    name: str
    values: str
    """Separated by spaces."""
    used: str | None
    """The value that is used instead. None refuses the values."""
    reason: str = ""
    """A translation with a reason gets a notice."""


@dataclass(frozen=True)
class Translation:
    """An option that gives one of our settings, but in other terms than an alias would."""

    setting: str
    value_type: SettingType
    doc: str
    convert: Callable[[Any], Any] = lambda value: value
    """From the option's value to the setting's. None leaves the setting at its default."""
    is_exact: bool = True
    """If the meanings differ, `doc` is printed as a notice."""
    implies: Mapping[str, Any] = field(default_factory=dict)
    """Values for other settings, unless the user gives them."""
