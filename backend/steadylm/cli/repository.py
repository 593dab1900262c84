"""`steadylm init` and `steadylm upgrade`."""

import contextlib
import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

import click

from steadylm.checkpoint.hub import absolute_if_exists, open_checkpoint, open_draft
from steadylm.checkpoint.lora import open_lora_adapters
from steadylm.cli.options import SettingsCommand, given_settings, option, setting_options
from steadylm.config.settings import DEFAULT_MODEL, Settings, format_lora_setting, parse_lora_setting
from steadylm.kernels.cuda.tile_table import resolve_tile_table
from steadylm.serving.model_config import TRTLLM_CONFIGS as TRTLLM_MODELS
from steadylm.serving.repository import find_steadylm_models, plan_upgrade, write_files, write_repository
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
@_trtllm_names_option
@setting_options
def init(directory: Path, model_argument: str | None, trtllm_names: bool, **options: Any) -> None:
    """Write a Triton model repository for MODEL into DIRECTORY, with the settings given."""
    options["model"] = options["model"] or model_argument
    settings: dict[str, Any] = {"model": DEFAULT_MODEL, **given_settings(options)}
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise SetupError(f"{directory} exists and is not an empty folder; name a new one.")
    given = Settings(**settings)
    open_draft(open_checkpoint(given.model, weights=False, revision=given.revision), given, weights=False)
    for name in settings.keys() & {"model", "tokenizer", "chat_template", "speculative_model"}:
        settings[name] = absolute_if_exists(settings[name])
    if "tile_table" in settings:
        settings["tile_table"] = resolve_tile_table(settings["tile_table"])
    if open_lora_adapters(Settings(**settings)):
        paths = parse_lora_setting(settings["lora"])
        settings["lora"] = format_lora_setting({name: absolute_if_exists(path) for name, path in paths.items()})
    try:
        write_repository(directory, {name: str(value) for name, value in settings.items()}, trtllm_names)
    except OSError as error:
        raise SetupError(f"{error.filename} cannot be written: {error.strerror}.") from None
    click.echo(f"Wrote {directory}. Serve it with:\n  steadylm serve --model-repository {shlex.quote(str(directory))}")


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@_trtllm_names_option
def upgrade(directory: Path, trtllm_names: bool) -> None:
    """Add this release's tensors to the model repository in DIRECTORY, keeping your edits.

    Only a plain tritonserver needs this: `steadylm serve` upgrades an older repository on the fly.
    """
    our_models = find_steadylm_models(directory)
    if "llm" not in our_models:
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
