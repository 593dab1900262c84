"""Merging flags, variables and files into settings. Every error in every source is reported at once."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from steadylm.config.compat import NeutralValue, Translation, UnsupportedOptions, ValueRule
from steadylm.config.known_options import (
    KNOWN_OPTIONS,
    SECTIONS,
    find_negated_option,
    find_option,
    find_value_rule,
    has_settings,
    intended_name,
    known_names,
    normalize_name,
    option_type,
)
from steadylm.config.settings import (
    BOOLEAN,
    GATEWAY_SETTINGS,
    SETTINGS,
    GatewaySettings,
    Setting,
    Settings,
    SettingType,
)
from steadylm.config.vllm_compat import KEEP_ALIVE_VARIABLE, SECRET_OPTIONS
from steadylm.system.errors import SetupError, short_repr

UNFILLED_PLACEHOLDER = re.compile(r"\$\{[^{}]*\}")
"""A template field that was never filled in, such as `${max_beam_width}` in TensorRT-LLM's config.pbtxt."""


@dataclass(frozen=True)
class RawSetting:
    """A name and a value as the user wrote them. Empty text means unset."""

    name: str
    text: str
    label: str
    """The flag, variable or key, for messages."""
    location: str = ""
    """The file and line, if any."""
    is_scalar: bool = True
    """False for a YAML list or mapping. `text` then abbreviates the value, unless it is a list of scalars."""

    def __str__(self) -> str:
        return self.label + self.at

    @property
    def at(self) -> str:
        return f" ({self.location})" if self.location else ""

    @property
    def label_and_value(self) -> str:
        text = "" if normalize_name(self.name) in SECRET_OPTIONS else self.text.strip()
        shown = text if text.isprintable() and len(text) <= 40 else short_repr(text, 40)
        return f"{self.label} {shown}".rstrip()


@dataclass
class SettingSource:
    """The command line, the environment or a file, with any errors and notices from reading it."""

    kind: str
    given: list[RawSetting] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ResolvedSettings:
    values: Mapping[str, Any]
    """Only the fields of `Settings` that the user gave, by name."""
    origins: Mapping[str, list[str]]
    """For each setting that was given, every place where it was. The last one wins."""
    notices: list[str]
    gateway: GatewaySettings

    @property
    def settings(self) -> Settings:
        return Settings(**self.values)


def resolve_settings(*sources: SettingSource, has_gateway: bool = False) -> ResolvedSettings:
    """A later source overrides an earlier one. A refused value raises SetupError even if it is overridden.

    Unless the caller runs a gateway, the gateway's settings are refused.
    """
    resolver = _Resolver(has_gateway)
    for source in sources:
        resolver.add_source(source)
    return resolver.finish()


def environment_source(environment: Mapping[str, str], table: Mapping[str, Setting] = SETTINGS) -> SettingSource:
    """Unknown STEADYLM_* variables are not errors: Kubernetes defines some for any service named steadylm."""
    given = [RawSetting(each.name, environment.get(each.variable, ""), each.variable) for each in table.values()]
    return SettingSource("variable", given)


def gateway_environment_sources(environment: Mapping[str, str]) -> list[SettingSource]:
    """steadylm's variables override vLLM's."""
    theirs = RawSetting("keep_alive_timeout_s", environment.get(KEEP_ALIVE_VARIABLE, ""), KEEP_ALIVE_VARIABLE)
    return [SettingSource("variable", [theirs]), environment_source(environment, GATEWAY_SETTINGS)]


class _Resolver:
    def __init__(self, has_gateway: bool) -> None:
        self._has_gateway = has_gateway
        self._values: dict[str, Any] = {}
        self._origins: dict[str, list[str]] = {}
        self._implied: dict[str, tuple[Any, str]] = {}  # setting name -> (its value unless it is given, the origin)
        self._ignored: dict[str, tuple[str, str]] = {}  # option name -> (what the user wrote, why it is ignored)
        self._inexact: dict[str, str] = {}  # setting name -> the notice about its translation
        self._unsupported_sections: dict[str, RawSetting] = {}
        self._notices: list[str] = []
        self._refusals: list[str] = []

    def add_source(self, source: SettingSource) -> None:
        self._refusals += source.refusals
        self._notices += source.notices
        first_mentions: dict[str, RawSetting] = {}
        for written in source.given:
            for raw in _expand_json(written):
                try:
                    self._add(raw, first_mentions, source.kind)
                except SetupError as error:
                    self._refusals.append(str(error))

    def finish(self) -> ResolvedSettings:
        for name, (value, origin) in self._implied.items():
            self._values.setdefault(name, value)
            self._origins.setdefault(name, [origin])
        gateway = GatewaySettings(**{name: self._values.pop(name) for name in GATEWAY_SETTINGS.keys() & self._values})
        try:
            Settings(**self._values)
        except SetupError as conflict:
            self._refusals.append(str(conflict))
        if refusals := list(dict.fromkeys(self._refusals)):
            heading = [f"{len(refusals)} things are wrong with the settings:"] if len(refusals) > 1 else []
            raise SetupError("\n  ".join(heading + refusals))
        self._ignore_settings_without_effect()
        self._ignore_cors_without_origins(gateway)
        ignored_by_reason: dict[str, list[str]] = {}
        for written, reason in self._ignored.values():
            ignored_by_reason.setdefault(reason, []).append(written)
        notices = [f"Ignoring {', '.join(written)}: {reason}." for reason, written in ignored_by_reason.items()]
        notices = [*self._notices, *self._inexact.values(), *notices]
        return ResolvedSettings(self._values, self._origins, notices, gateway)

    def _add(self, raw: RawSetting, first_mentions: dict[str, RawSetting], source_kind: str) -> None:
        name = _option_name(raw)
        if UNFILLED_PLACEHOLDER.fullmatch(raw.text.strip()):
            self._notices.append(f"Ignoring {raw.label_and_value}: the template's field was never filled in.")
        elif name and raw.text.strip():
            if find_negated_option(raw.name):
                raw = _without_negation(raw, name)
            option = KNOWN_OPTIONS[name]
            origin = f"{source_kind} {raw.location or raw.label}"
            if isinstance(option, Setting):
                self._add_setting(option, raw, first_mentions.setdefault(option.name, raw), origin)
            elif isinstance(option, Translation):
                self._add_translation(option, raw, first_mentions.setdefault(option.setting, raw), origin)
            else:
                self._add_unsupported(option, name, raw)

    def _ignore_settings_without_effect(self) -> None:
        decoding_type, tp_size = self._values.get("speculative_decoding_type"), self._values.get("tp_size", 1)
        for name, value in self._values.items():
            setting = SETTINGS[name]
            if setting.decoding_types and decoding_type not in setting.decoding_types and value != setting.default:
                types = " or ".join(f"`{each}`" for each in setting.decoding_types)
                self._ignored[name] = setting.key, f"`speculative_config.decoding_type` is not {types}"
            if name in ("ep_size", "moe_tensor_parallel_size") and value > 1 and tp_size == 1:
                self._ignored[name] = setting.key, "`tp_size` is 1, so there are no ranks to divide experts among"

    def _ignore_cors_without_origins(self, gateway: GatewaySettings) -> None:
        for name in ("allowed_methods", "allowed_headers", "allow_credentials"):
            if not gateway.allowed_origins and getattr(gateway, name) != GATEWAY_SETTINGS[name].default:
                self._ignored[name] = name, "`allowed_origins` is not set, so no web page may call the gateway"

    def _add_setting(self, setting: Setting, raw: RawSetting, first_mention: RawSetting, origin: str) -> None:
        _check_scalar(raw, setting.value_type)
        rule = _check_value_rules(raw, setting.name, normalize_name(raw.name))
        value = setting.value_type.parse(rule.used) if rule and rule.used else _parse(setting.value_type, raw)
        if setting.name in GATEWAY_SETTINGS and not self._has_gateway and value != setting.default:
            raise SetupError(f"{raw} is refused: it is the gateway's, so give it to `steadylm serve` or `gateway`.")
        self._set(setting.name, value, raw, first_mention, origin)
        self._update_notice(setting.name, raw, rule.reason if rule else "")

    def _add_translation(self, option: Translation, raw: RawSetting, first_mention: RawSetting, origin: str) -> None:
        _check_scalar(raw, option.value_type)
        self._set(option.setting, option.convert(_parse(option.value_type, raw)), raw, first_mention, origin)
        self._implied |= {name: (value, origin) for name, value in option.implies.items()}
        if not option.is_exact:
            key = SETTINGS[option.setting].key
            self._inexact[option.setting] = f"Reading {raw.label_and_value} as {key}: {option.doc}."

    def _set(self, name: str, value: Any, raw: RawSetting, first_mention: RawSetting, origin: str) -> None:
        """A value of None restores the default."""
        if first_mention is not raw and self._values.get(name, value) != value:
            raise SetupError(f"{first_mention} and {raw} are one setting; give only one.")
        if value is None:
            self._values.pop(name, None)
        else:
            self._values[name] = value
        self._origins.setdefault(name, []).append(origin)
        self._inexact.pop(name, None)

    def _add_unsupported(self, option: UnsupportedOptions, name: str, raw: RawSetting) -> None:
        _check_value_rules(raw, name)
        is_neutral = _is_neutral(_parse(option_type(name), raw), option.names[name])
        if name.endswith(".*"):
            section = name.removesuffix(".*")
            if has_settings(section):
                name = normalize_name(raw.name)  # part of the section is supported, so the message names the key
            else:  # one message for the whole section
                raw = self._unsupported_sections.setdefault(name, replace(raw, label=section, text=""))
        if option.refused and not is_neutral:
            raise SetupError(f"{raw.label_and_value}{raw.at} is refused: {option.reason}.")
        self._update_notice(name, raw, "" if is_neutral else option.reason)

    def _update_notice(self, name: str, raw: RawSetting, reason: str) -> None:
        """An empty reason withdraws the notice about an earlier source's value."""
        if reason:
            self._ignored[name] = raw.label_and_value, reason
        else:
            self._ignored.pop(name, None)


def _expand_json(raw: RawSetting) -> Iterator[RawSetting]:
    """Yield each key of a section that is written as JSON, as in `--speculative-config '{"method": "ngram"}'`."""
    if not (raw.is_scalar and normalize_name(raw.name) in SECTIONS and raw.text.lstrip().startswith("{")):
        yield raw
        return
    try:
        section = json.loads(raw.text)
    except (ValueError, RecursionError):
        yield raw  # `_option_name` refuses it, unless the whole section is unsupported
        return
    for key, value in section.items():
        text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
        label = f"{raw.label}.{key if key.isprintable() else short_repr(key)}"
        yield from _expand_json(RawSetting(f"{raw.name}.{key}", text, label, raw.location, not isinstance(value, list)))


def _option_name(raw: RawSetting) -> str | None:
    """The entry of `KNOWN_OPTIONS` that was meant, or None for an empty section."""
    spelling, text = normalize_name(raw.name), raw.text.strip()
    is_broken_json = text.startswith("{") and has_settings(spelling)
    if (name := find_option(spelling) or find_negated_option(spelling)) and not is_broken_json:
        return name
    if spelling not in SECTIONS:
        raise SetupError(f"{short_repr(raw.label)}{raw.at} is not a setting{_suggestion(spelling)}.")
    if text and not UNFILLED_PLACEHOLDER.fullmatch(text):
        raise SetupError(
            f"{raw} is a section; give it a JSON object, or in a file `key: value` lines, not {short_repr(raw.text)}."
        )
    return None


def _without_negation(raw: RawSetting, switch: str) -> RawSetting:
    """Turn `--no-enable-lora true` into `--enable-lora false`."""
    label = re.sub(r"\bno[-_]", "", raw.label, count=1)
    return replace(raw, name=switch, text=str(not _parse(BOOLEAN, raw)).lower(), label=label)


def _suggestion(name: str) -> str:
    """Suggest the same key in another section, or else the key of this section that it misspells."""
    section, _, key = name.rpartition(".")
    names = known_names()
    is_specific = key.count("_") >= 2  # a key such as `max_tokens` or `backend` means something else in each section
    if is_specific and (elsewhere := [each for each in names if each.rpartition(".")[2] == key]):
        return f" (did you mean {key if key in elsewhere else ' or '.join(elsewhere)}?)"
    meant = intended_name(key, (each.rpartition(".")[2] for each in names if each.rpartition(".")[0] == section))
    return f" (did you mean {meant}?)" if meant else "; `steadylm serve --help` lists the settings"


def _check_scalar(raw: RawSetting, value_type: SettingType) -> None:
    if not (raw.is_scalar or value_type.is_list):
        raise SetupError(f"{raw} takes a single value, not {raw.text if len(raw.text) < 40 else '[...]'}.")


def _check_value_rules(raw: RawSetting, *names: str) -> ValueRule | None:
    """Return the rule that translates another server's value, if any. Raise SetupError if the rule refuses it."""
    rule = find_value_rule(names, raw.text.strip())
    if rule and rule.used is None:
        raise SetupError(f"{raw.label_and_value}{raw.at} is refused: {rule.reason}.")
    return rule


def _parse(value_type: SettingType, raw: RawSetting) -> Any:
    try:
        return value_type.parse(raw.text.strip())
    except (ValueError, RecursionError):  # the second comes from deeply nested JSON
        raise SetupError(f"{raw} must be {value_type.description}, not {short_repr(raw.text)}.") from None


def _is_neutral(value: Any, neutral: NeutralValue) -> bool:
    if isinstance(neutral, str):
        neutral = (neutral,)
    return value.lower() in map(str.lower, neutral) if isinstance(neutral, tuple) else bool(value == neutral)
