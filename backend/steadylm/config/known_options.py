"""Every name that steadylm knows: its own settings, TensorRT-LLM's options and vLLM's. Also suggestions for others."""

from collections.abc import Iterable

from steadylm.config import trtllm_compat, vllm_compat
from steadylm.config.compat import Translation, UnsupportedOptions, ValueRule
from steadylm.config.settings import ALL_SETTINGS, BOOLEAN, NUMBER, SETTINGS, TEXT, Setting, SettingType
from steadylm.config.trtllm_compat import LEGACY_SECTION

ALIASES = trtllm_compat.ALIASES | vllm_compat.ALIASES
UNSUPPORTED_OPTIONS = trtllm_compat.UNSUPPORTED_OPTIONS + vllm_compat.UNSUPPORTED_OPTIONS
VALUE_RULES = trtllm_compat.VALUE_RULES + vllm_compat.VALUE_RULES

KNOWN_OPTIONS: dict[str, Setting | Translation | UnsupportedOptions] = {
    **{name: option for option in (*UNSUPPORTED_OPTIONS, vllm_compat.SERVER_OPTIONS) for name in option.names},
    **vllm_compat.TRANSLATIONS,
    **{spelling: SETTINGS[name] for spelling, name in ALIASES.items()},
    **{name: setting for setting in ALL_SETTINGS.values() for name in (setting.name, setting.key)},
}
SECTIONS = {name[:index] for name in KNOWN_OPTIONS for index, character in enumerate(name) if character == "."}
SECTIONS.add(LEGACY_SECTION)


def normalize_name(spelling: str) -> str:
    return spelling.replace("-", "_").removeprefix(f"{LEGACY_SECTION}.")


def find_option(spelling: str) -> str | None:
    """The key of `KNOWN_OPTIONS` that matches a name, either exactly or as the closest `section.*`."""
    parts = normalize_name(spelling).split(".")
    wildcards = (".".join([*parts[:length], "*"]) for length in range(len(parts), 0, -1))
    return next((name for name in (".".join(parts), *wildcards) if name in KNOWN_OPTIONS), None)


def find_negated_option(spelling: str) -> str | None:
    """The switch that a name such as `no-enable-prefix-caching` turns off."""
    name = normalize_name(spelling)
    switch = name.removeprefix("no_")
    if name not in KNOWN_OPTIONS and switch in KNOWN_OPTIONS and option_type(switch) is BOOLEAN:
        return switch
    return None


def option_type(name: str) -> SettingType:
    """The type of an entry of `KNOWN_OPTIONS`. An unsupported option has the type of its neutral value."""
    option = KNOWN_OPTIONS[name]
    if not isinstance(option, UnsupportedOptions):
        return option.value_type
    if isinstance(option.names[name], bool):
        return BOOLEAN
    return NUMBER if isinstance(option.names[name], int | float) else TEXT


def has_settings(section: str) -> bool:
    """Whether steadylm supports some of a section's keys."""
    return any(setting.key.startswith(f"{section}.") for setting in SETTINGS.values())


def find_value_rule(names: tuple[str, ...], text: str) -> ValueRule | None:
    found = (rule for rule in VALUE_RULES if rule.name in names and text.lower() in rule.values.lower().split())
    return next(found, None)


def known_names() -> list[str]:
    return sorted({name.removesuffix(".*") for name in KNOWN_OPTIONS} | SECTIONS)


def intended_name(name: str, known: Iterable[str]) -> str | None:
    """The one known name that `name` misspells, or abbreviates by leaving out `_size`.

    A name that is merely similar usually means something else, as `enable_lora` and `enable_prefix_caching` do.
    """
    letters = _letters(name)
    matches = {each for each in known if _differ_by_one_slip(letters, _letters(each)) or each == f"{name}_size"}
    return matches.pop() if len(matches) == 1 else None


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _differ_by_one_slip(typed: str, meant: str) -> bool:
    """Whether at most one letter is wrong, extra or missing, or two neighbors are swapped."""
    while typed and meant and typed[0] == meant[0]:
        typed, meant = typed[1:], meant[1:]
    is_swap = typed[:2] == meant[:2][::-1] and typed[2:] == meant[2:]
    return is_swap or typed[1:] in (meant, meant[1:]) or typed == meant[1:]
