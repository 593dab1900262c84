"""Command-line options that several commands share, and the parsing of settings flags."""

import contextlib
import functools
import os
import re
import shlex
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from steadylm.config.api_keys import (
    ADMIN_KEY_VARIABLE,
    KEYS_FILE_VARIABLE,
    NAMED_KEYS_VARIABLE,
    VLLM_KEY_VARIABLE,
    ApiKeys,
    nonempty,
)
from steadylm.config.compat import UnsupportedOptions
from steadylm.config.known_options import (
    KNOWN_OPTIONS,
    SECTIONS,
    find_negated_option,
    find_option,
    intended_name,
    known_names,
    normalize_name,
    option_type,
)
from steadylm.config.settings import (
    ALL_SETTINGS,
    API_KEY_VARIABLE,
    BOOLEAN,
    GATEWAY_SETTINGS,
    NAMED_PATHS,
    SETTINGS,
    Setting,
)
from steadylm.config.sources import (
    UNFILLED_PLACEHOLDER,
    RawSetting,
    ResolvedSettings,
    SettingSource,
    environment_source,
    gateway_environment_sources,
    resolve_settings,
)
from steadylm.config.trtllm_compat import NULL_MEANS
from steadylm.config.vllm_compat import SERVER_OPTIONS, SHORT_FLAGS, extra_names_notice
from steadylm.config.yaml_file import yaml_source
from steadylm.launcher.ports import OPENAI_PORT
from steadylm.replicas.placement import REQUESTS_PER_REPLICA
from steadylm.serving.repository import read_repository_settings
from steadylm.system.errors import short_repr

Command = Callable[..., None]
_PORT = click.IntRange(1, 65535)
_COUNT = click.IntRange(1, 10_000)


def option(flag: str, *names: str, **attributes: Any) -> Callable[[Command], Command]:
    """Like `click.option`, but the flag may be spelled with `-` or `_`."""
    words = flag.removeprefix("--")
    spellings = dict.fromkeys((flag, f"--{words.replace('-', '_')}", f"--{words.replace('_', '-')}"))
    return click.option(*spellings, *names, **attributes)


def option_group(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda decorated, add: add(decorated), reversed(options), command)


def _setting_option(setting: Setting) -> Callable[[Command], Command]:
    """The flag's value stays text, so that `resolve_settings` checks every source in the same way."""
    attributes: dict[str, Any] = {"metavar": setting.value_type.metavar, "help": setting.doc}
    if setting.default not in (None, ()):
        attributes["help"] += f"  [default: {format_value(setting.default)}]"
    if setting.value_type is BOOLEAN:
        attributes |= {"is_flag": False, "flag_value": "true"}
    elif setting.value_type is NAMED_PATHS:
        attributes |= {"multiple": True, "callback": lambda _context, _option, words: shlex.join(filter(None, words))}
    return option(f"--{setting.name}", setting.name, **attributes)


def format_value(value: object) -> str:
    if value is None or value == ():
        return "unset"
    if isinstance(value, tuple) and isinstance(value[0], str):
        return ",".join(value)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if text.isprintable() else short_repr(text)


class SettingsCommand(click.Command):
    """A command with `setting_options` that also accepts other servers' flags, as the parameter `other_flags`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {flag: each for each in self.get_params(ctx) if isinstance(each, click.Option) for flag in each.opts}
        max_positionals = sum(isinstance(each, click.Argument) for each in self.params)
        flags = _SplitFlags(args, options, max_positionals, booleans_take_any_word=False)
        if flags.num_positionals > max_positionals:
            flags = _SplitFlags(args, options, max_positionals, booleans_take_any_word=True)
        rest = super().parse_args(ctx, flags.for_click)
        ctx.params["other_flags"] = flags.others
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                if setting := ALL_SETTINGS.get(str(parameter.name)):
                    row = f"--{setting.name} {setting.value_type.metavar}", record[1]
                    sections.setdefault(setting.topic, []).append(row)
                else:
                    sections["Options"].append(record)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=44)
        formatter.write_paragraph()
        formatter.write_text(
            "Flags may be spelled with - or _, and a true/false flag without a value means true."
            " trtllm-serve's and vLLM's flags are recognized too: `steadylm check` shows how each is handled."
        )


class _SplitFlags:
    """Separates the flags that click knows from the others, because click would stop at the first unknown one.

    A boolean flag may stand alone before MODEL, as in `--trust_remote_code gpt2`. So `--enable_split_k maybe` is
    ambiguous. The word is taken as a positional argument, with a notice, unless that would make too many of them.

    Some of vLLM's flags take a list, as in `--served-model-name a b`. A further word is part of the list if MODEL has
    been given already. Adapters can be told from MODEL by their form.
    """

    def __init__(
        self, args: list[str], options: Mapping[str, click.Option], max_positionals: int, booleans_take_any_word: bool
    ) -> None:
        self._words, self._options, self._booleans_take_any_word = deque(args), options, booleans_take_any_word
        self._max_positionals = max_positionals
        self.for_click: list[str] = []
        self.others = SettingSource("flag")
        self.num_positionals = 0
        while self._words and self._words[0] != "--":
            word = _long_form(self._words.popleft())
            flag, equals, text = word.partition("=")
            if not flag.startswith("--"):
                self.for_click.append(word)
                self.num_positionals += not word.startswith("-")
            elif flag not in options:
                self._add_other(flag, text if equals else self._take_value(flag))
            elif not equals and _is_boolean(flag):
                self.for_click.append(f"{flag}={self._take_value(flag)}")
            elif self._words and not equals and not options[flag].is_flag:
                self._add_own(flag, self._words.popleft())
            else:
                self.for_click.append(word)
        self.num_positionals += max(len(self._words) - 1, 0)  # those after `--`
        self.for_click += self._words

    def _add_own(self, flag: str, text: str) -> None:
        name = self._options[flag].name
        if name == "allowed_media_domains":
            text = " ".join([text, *self._take_rest_of_list()])
        self.for_click += [flag, text]
        if name == "served_model_name" and (others := self._take_rest_of_list()):
            self.others.notices.append(extra_names_notice([text, *others]))
        elif name == "api_key" and self._take_rest_of_list():
            self.others.refusals.append(f"{flag} takes one key; for several, repeat --named-api-key NAME=KEY.")

    def _take_rest_of_list(self) -> list[str]:
        return self._take_while(lambda word: self.num_positionals >= self._max_positionals)

    def _take_while(self, belongs: Callable[[str], bool]) -> list[str]:
        words = []
        while self._words and not self._words[0].startswith("-") and belongs(self._words[0]):
            words.append(self._words.popleft())
        return words

    def _take_value(self, flag: str) -> str | None:
        if not _is_boolean(flag):
            return self._words.popleft() if self._words and not self._words[0].startswith("--") else None
        word = self._words[0] if self._words else ""
        with contextlib.suppress(ValueError):
            BOOLEAN.parse(word)
            return self._words.popleft()
        if word.isalnum() and not os.path.exists(word):
            if self._booleans_take_any_word:
                return self._words.popleft()  # it will be refused, under the flag's name
            self.others.notices.append(
                f"{flag} takes {BOOLEAN.description}, so it is set to true and {short_repr(word)} is read as"
                " a separate argument, such as MODEL."
            )
        return "true"

    def _add_other(self, flag: str, text: str | None) -> None:
        name, source = normalize_name(flag[2:]), self.others
        if name == "set":
            key, equals, text = (text or "").partition("=")
            if not equals:
                source.refusals.append(f"--set takes KEY=VALUE, not {short_repr(key)}.")
            elif text in ("null", "~"):
                source.given.append(RawSetting(*NULL_MEANS.get(normalize_name(key), (key, "")), f"--set {key}"))
            else:
                source.given.append(RawSetting(key, text, f"--set {key}"))
        elif not (find_option(name) or find_negated_option(name) or name in SECTIONS):
            self._take_rest_of_list()
            source.refusals.append(f"{short_repr(flag)} is not a flag{self._suggestion(name)}.")
        elif text is None:
            source.refusals.append(f"{flag} needs a value.")
        else:
            self.num_positionals += name == "model"
            text = self._whole_value(name, text)
            if name not in SECTIONS:  # the last of a repeated flag wins, with or without `no-`
                source.given = [each for each in source.given if _switch_name(each.name) != _switch_name(name)]
            source.given.append(RawSetting(name, text, flag))

    def _whole_value(self, name: str, first: str) -> str:
        """Joins the words of a flag that takes a list. The adapters of a repeated `--lora-modules` add up."""
        if name == "lora_modules":
            earlier = [each.text for each in self.others.given if each.name == name]
            more = self._take_while(lambda word: word.startswith(("{", "[")) or _is_named_path(word))
            return " ".join([*earlier, shlex.join(filter(None, [first, *more]))])
        if isinstance(KNOWN_OPTIONS.get(name), UnsupportedOptions) and not _is_boolean(f"--{name}"):
            return " ".join([first, *self._take_rest_of_list()])
        return first

    def _suggestion(self, name: str) -> str:
        own = (normalize_name(flag[2:]) for flag in self._options if flag.startswith("--"))
        meant = intended_name(name, [*own, *known_names()])
        return f" (did you mean --{meant}?)" if meant else "; --help lists the flags"


def _long_form(word: str) -> str:
    """Spells out vLLM's short flags, as in `-tp`, `-tp=2`, `-cc.mode=3` and `-O3`."""
    if level := re.fullmatch(r"-O(\d)", word):
        return f"{SHORT_FLAGS['-O']}={level[1]}"
    short = re.split("[=.]", word)[0]
    return SHORT_FLAGS.get(short, short) + word.removeprefix(short)


def _is_named_path(word: str) -> bool:
    return "=" in word and not os.path.exists(word)


def _switch_name(name: str) -> str:
    return find_negated_option(name) or name


def _is_boolean(flag: str) -> bool:
    name = find_option(_switch_name(flag[2:]))
    return name is not None and option_type(name) is BOOLEAN


def _read_settings_file(context: click.Context, _option: click.Parameter, path: Path | None) -> SettingSource | None:
    """The file's `host`, `port` and `api_key` are not settings. They become the defaults of the command's flags."""
    if path is None:
        return None
    source = yaml_source(path)
    flags = SERVER_OPTIONS.names.keys() & {parameter.name for parameter in context.command.params}
    defaults = {}
    for raw in list(source.given):
        name = normalize_name(raw.name)
        text = "" if UNFILLED_PLACEHOLDER.fullmatch(raw.text.strip()) else raw.text
        if name in flags and raw.is_scalar and (text or name == "api_key"):  # a missing key must not open the API
            defaults[name] = text
            source.given.remove(raw)
    context.default_map = defaults
    return source


def resolve_options(options: Mapping[str, Any], repository: Path | None = None) -> ResolvedSettings:
    """The settings of one unnamed model. The repository's have the lowest precedence."""
    stored = [read_repository_settings(repository)] if repository else []
    return resolve_settings(*stored, *server_sources(options), has_gateway=GATEWAY_SETTINGS.keys() <= options.keys())


def server_sources(options: Mapping[str, Any]) -> list[SettingSource]:
    """Flags override variables, which override the YAML file.

    A command reads only the variables of the settings that it has flags for.
    """
    sources = []
    if options.get("yaml_file"):
        sources.append(options["yaml_file"])
    if SETTINGS.keys() <= options.keys():
        sources.append(environment_source(os.environ))
    if GATEWAY_SETTINGS.keys() <= options.keys():
        sources += gateway_environment_sources(os.environ)
    own = [
        RawSetting(name, options.get(name) or "", "MODEL" if name == "model" else f"--{name}") for name in ALL_SETTINGS
    ]
    others = options.get("other_flags", SettingSource("flag"))
    return [*sources, replace(others, given=own + others.given)]


def resolve_with_notices(options: Mapping[str, Any], repository: Path | None = None) -> ResolvedSettings:
    """Like `resolve_options`, and prints the notices."""
    resolved = resolve_options(options, repository)
    for notice in resolved.notices:
        click.echo(notice, err=True)
    return resolved


def given_settings(options: Mapping[str, Any], repository: Path | None = None) -> dict[str, Any]:
    """Print the notices, and return the settings that the user gave."""
    return dict(resolve_with_notices(options, repository).values)


SECRET_OPTIONS = ("api_key", "named_api_keys", "admin_key")


def _key_option(flag: str, variable: str, help_text: str) -> Callable[[Command], Command]:
    def check(context: click.Context, parameter: click.Parameter, key: str | None) -> str | None:
        return nonempty(key, flag)

    return option(flag, envvar=variable, show_envvar=True, metavar="KEY", callback=check, help=help_text)


api_key_option = functools.partial(_key_option, "--api-key", API_KEY_VARIABLE)
admin_key_option = functools.partial(_key_option, "--admin-key", ADMIN_KEY_VARIABLE)


class _UnsplitText(click.types.StringParamType):
    """click would split the variable of a repeatable flag at every space."""

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [rv]


def _collect_keys(command: Command) -> Command:
    """Gives the command one `keys` argument in place of the four options."""

    @functools.wraps(command)
    def with_keys(
        api_key: str | None,
        named_api_keys: Sequence[str],
        api_keys_file: Path | None,
        admin_key: str | None,
        **options: Any,
    ) -> None:
        for variable in (NAMED_KEYS_VARIABLE, KEYS_FILE_VARIABLE, ADMIN_KEY_VARIABLE):
            nonempty(os.environ.get(variable), variable)  # click takes an empty variable for an unset one
        keys = ApiKeys.collect(api_key, named_api_keys, api_keys_file, admin_key).with_vllm_key(os.environ)
        if vllm_key := os.environ.get(VLLM_KEY_VARIABLE, "").strip():
            used = f"Using {VLLM_KEY_VARIABLE} as an API key."
            ignored = f"Ignoring {VLLM_KEY_VARIABLE}: the key from --api-key or {API_KEY_VARIABLE} overrides it."
            click.echo(used if vllm_key in keys.names else ignored, err=True)
        command(keys=keys, **options)

    return with_keys


setting_options = option_group(
    option(
        "--extra_llm_api_options",
        "--config",
        "yaml_file",
        type=click.Path(path_type=Path),
        is_eager=True,
        callback=_read_settings_file,
        help="A YAML file of settings.",
    ),
    *(_setting_option(setting) for setting in SETTINGS.values() if setting.name != "model"),
)
gateway_options = option_group(
    option("--host", default="127.0.0.1", show_default=True, help="The address that the OpenAI API listens on."),
    option("--port", type=_PORT, help=f"The OpenAI API's port.  [default: {OPENAI_PORT}]"),
    api_key_option("The API key that OpenAI clients must send."),
    option(
        "--named-api-key",
        "named_api_keys",
        type=_UnsplitText(),
        multiple=True,
        metavar="NAME=KEY",
        envvar=NAMED_KEYS_VARIABLE,
        show_envvar=True,
        help="One of several API keys. Repeat the flag, or separate keys by commas. Each name gets a fair share.",
    ),
    option(
        "--api-keys-file",
        type=click.Path(path_type=Path),
        envvar=KEYS_FILE_VARIABLE,
        show_envvar=True,
        help="A file with one NAME=KEY on each line.",
    ),
    admin_key_option("The only key that may read the status, traces and metrics, and cancel requests."),
    *map(_setting_option, GATEWAY_SETTINGS.values()),
    _collect_keys,
)
triton_options = option_group(
    option("--http-port", type=_PORT, help="Triton's HTTP port.  [default: 8000]"),
    option("--grpc-port", type=_PORT, help="Triton's gRPC port.  [default: 8001]"),
    option("--metrics-port", type=_PORT, help="Triton's metrics port.  [default: 8002]"),
    option("--triton-host", default="127.0.0.1", show_default=True, help="The address that Triton listens on."),
    option(
        "--model-repository",
        type=click.Path(path_type=Path),
        envvar="STEADYLM_MODEL_REPOSITORY",
        help="A model repository written by `steadylm init`.  [default: a temporary one]",
    ),
    option("--verbose", is_flag=True, help="Show all of Triton's log."),
)
ray_address_option = option(
    "--ray-address", help="HOST:PORT of the head of the Ray cluster for the replicas. This machine must be a node."
)
scaling_options = option_group(
    ray_address_option,
    option("--replicas", type=_COUNT, help="Serve from this many Triton replicas on Ray Serve, with failover."),
    option("--max-replicas", type=_COUNT, help="Let Ray autoscale up to this many replicas."),
    option(
        "--requests-per-replica",
        type=_COUNT,
        help=f"The requests in progress per replica that autoscaling aims for.  [default: {REQUESTS_PER_REPLICA}]",
    ),
)
