"""`steadylm init` and `steadylm upgrade`."""

import contextlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from steadylm.checkpoint.hub import absolute_if_exists, open_checkpoint, open_draft
from steadylm.checkpoint.lora import open_lora_adapters
from steadylm.cli.options import SettingsCommand, given_settings, option, setting_options
from steadylm.config.settings import DEFAULT_MODEL, Settings, format_lora_setting, parse_lora_setting
from steadylm.kernels.cuda.tile_table import resolve_tile_table
from steadylm.launcher.model_files import task_of
from steadylm.serving.model_config import TRTLLM_CONFIGS as TRTLLM_MODELS
from steadylm.serving.model_group import check_model_name, find_groups
from steadylm.serving.repository import find_steadylm_models, plan_upgrade, repository_files, write_files
from steadylm.system.errors import SetupError

_trtllm_names_option = option(
    "--trtllm-names",
    is_flag=True,
    help="Also write preprocessing, tensorrt_llm, postprocessing and tensorrt_llm_bls, for clients that call those.",
)


@click.command(cls=SettingsCommand)
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("model_argument", metavar="[MODEL]", required=False)
@option("--model", help=f"The same as MODEL: a hub name or a folder.  [default: {DEFAULT_MODEL}]")
@option("--name", default="", help="Add the model under this name, beside any others that DIRECTORY has.")
@_trtllm_names_option
@setting_options
def init(directory: Path, model_argument: str | None, name: str, trtllm_names: bool, **options: Any) -> None:
    """Write a Triton model repository for MODEL into DIRECTORY, with the settings given."""
    options["model"] = options["model"] or model_argument
    settings: dict[str, Any] = {"model": DEFAULT_MODEL, **given_settings(options)}
    if name:
        check_model_name(name)
    elif directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise SetupError(f"{directory} exists and is not an empty folder; name a new one, or add a model with --name.")
    given = Settings(**settings)
    open_draft(open_checkpoint(given.model, weights=False, revision=given.revision), given, weights=False)
    task = task_of(given)
    if trtllm_names and (name or task != "generate"):
        raise SetupError("--trtllm-names is only for an unnamed model that generates text.")
    files = repository_files(_as_parameters(settings), trtllm_names, name, task)
    if name:
        _refuse_taken_name(directory, name, files)
    try:
        write_files(directory, files)
    except OSError as error:
        raise SetupError(f"{error.filename} cannot be written: {error.strerror}.") from None
    done = f"Added {name} to {directory}" if name else f"Wrote {directory}"
    click.echo(f"{done}. Serve it with:\n  steadylm serve --model-repository {shlex.quote(str(directory))}")


def _refuse_taken_name(directory: Path, name: str, files: Iterable[str]) -> None:
    for path in files:
        if os.path.lexists(folder := directory / Path(path).parts[0]):
            raise SetupError(f"{folder} exists already; choose another name than {name}, or remove that model.")
    if any(group.name == name for group in find_groups(directory)):
        raise SetupError(f"{directory} has a model named {name} already; choose another name.")


def _as_parameters(settings: dict[str, Any]) -> dict[str, str]:
    """Paths become absolute, because Triton may run in another working directory."""
    settings = dict(settings)
    for name in settings.keys() & {"lora_update_dir", "weights_update_dir"}:
        settings[name] = ":".join(
            os.path.abspath(os.path.expanduser(path)) for path in settings[name].split(":") if path
        )
    for name in settings.keys() & {"model", "tokenizer", "chat_template", "speculative_model"}:
        settings[name] = absolute_if_exists(settings[name])
    if "tile_table" in settings:
        settings["tile_table"] = resolve_tile_table(settings["tile_table"])
    if open_lora_adapters(Settings(**settings)):
        paths = parse_lora_setting(settings["lora"])
        settings["lora"] = format_lora_setting({name: absolute_if_exists(path) for name, path in paths.items()})
    return {name: str(value) for name, value in settings.items()}


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@_trtllm_names_option
def upgrade(directory: Path, trtllm_names: bool) -> None:
    """Add this release's tensors to the model repository in DIRECTORY, keeping your edits.

    Only a plain tritonserver needs this: `steadylm serve` upgrades an older repository on the fly.
    """
    our_models = find_steadylm_models(directory)
    if "llm" not in our_models and (trtllm_names or not find_groups(directory)):
        raise SetupError(f"{directory} has no llm model of steadylm's; `steadylm init` writes a repository.")
    new_models = [name for name in TRTLLM_MODELS if name not in our_models] if trtllm_names else []
    if taken := [name for name in new_models if (directory / name).exists()]:
        raise SetupError(f"{directory / taken[0]} is not steadylm's; move it away, or leave out --trtllm-names.")
    upgraded = plan_upgrade(directory, trtllm_names)
    try:
        for name, text in upgraded.items():
            _replace_atomically(directory / name / "config.pbtxt", text)
            click.echo(f"Upgraded {directory / name / 'config.pbtxt'}")
        for name in new_models:
            write_files(directory, TRTLLM_MODELS[name].files(name))
            click.echo(f"Wrote {directory / name}")
    except OSError as error:
        raise SetupError(f"{directory / name} cannot be written: {error.strerror}.") from None
    if not upgraded and not new_models:
        click.echo(f"{directory} is up to date.")


def _replace_atomically(path: Path, text: str) -> None:
    """Keep the file's mode, its owner and any symlink to it."""
    path = path.resolve()
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(descriptor)
        shutil.copymode(path, temporary)
        with contextlib.suppress(PermissionError):
            os.chown(temporary, path.stat().st_uid, path.stat().st_gid)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
