"""Settings from the command line, the environment and a YAML file."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import yaml

from steadylm.core.errors import SetupError
from steadylm.core.settings import SETTINGS, SWITCH, read_environment, read_settings

_SECTIONS = {setting.key.partition(".")[0] for setting in SETTINGS.values() if "." in setting.key}


def setting_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add a flag for each setting but `model`, spelt with `_` or `-`, and one for the YAML file."""
    for setting in reversed(SETTINGS.values()):
        if setting.name == "model":
            continue
        flags = dict.fromkeys(f"--{name}" for name in (setting.name, setting.name.replace("_", "-")))
        default = "" if setting.default is None else f"  [default: {setting.default}]"
        bare: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if setting.kind is SWITCH else {}
        command = click.option(*flags, setting.name, metavar="VALUE", help=setting.doc + default, **bare)(command)
    flags = dict.fromkeys(("--extra_llm_api_options", "--extra-llm-api-options", "--config"))
    return click.option(*flags, "yaml_file", type=click.Path(path_type=Path), help="A YAML file of settings.")(command)


def given_settings(options: dict[str, Any]) -> dict[str, Any]:
    """What the operator has set: flags over variables over the YAML file."""
    path = options["yaml_file"]
    from_file = read_settings(_read_yaml(path), str(path)) if path else {}
    flags = {name: text for name, text in options.items() if name in SETTINGS and text is not None}
    return from_file | read_environment(os.environ) | read_settings(flags, "the command line")


def _read_yaml(path: Path) -> dict[str, str]:
    """Each value's text by its dotted key. YAML's own typing is skipped: the setting's kind decides."""
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)  # from bytes, it copes with a BOM and with UTF-16
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    texts: dict[str, str] = {}
    for key, node in _leaves(root, "", path):
        if key in texts:
            raise SetupError(f"{key} is set twice in {path}, the second time on line {node.start_mark.line + 1}.")
        if not isinstance(node, yaml.ScalarNode):
            raise SetupError(
                f"{key} on line {node.start_mark.line + 1} of {path} is not a setting with a single value."
            )
        texts[key] = "" if _is_null(node) else node.value
    return texts


def _leaves(node: yaml.Node | None, prefix: str, path: Path) -> Iterator[tuple[str, yaml.Node]]:
    if node is None or _is_null(node):
        return
    if not isinstance(node, yaml.MappingNode):
        raise SetupError(f"Line {node.start_mark.line + 1} of {path} must be of the form `key: value`.")
    for key, value in node.value:
        name = f"{prefix}{key.value}"
        yield from _leaves(value, f"{name}.", path) if name in _SECTIONS else [(name, value)]


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")
