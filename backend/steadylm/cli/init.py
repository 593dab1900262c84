"""`steadylm init` and `steadylm upgrade`."""

import contextlib
import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

import click

from steadylm.cli.options import SettingsCommand, given_settings, setting_options
from steadylm.core.adapter_names import as_setting, paths_by_name
from steadylm.core.adapters import open_adapters
from steadylm.core.draft import open_draft
from steadylm.core.errors import SetupError
from steadylm.core.hub import absolute_if_there, open_checkpoint
from steadylm.core.settings import DEFAULT_MODEL, Settings
from steadylm.kernels.cuda.tile_file import checked_setting
from steadylm.serving.repository import write_files, write_repository
from steadylm.serving.trtllm.blueprints import BLUEPRINTS as TRTLLM_MODELS
from steadylm.serving.upgrade import our_models, upgraded_configs

_trtllm_names_option = click.option(
    "--trtllm-names",
    "--trtllm_names",
    is_flag=True,
    help="Also write preprocessing, tensorrt_llm, postprocessing and tensorrt_llm_bls, for clients that call those.",
)


@click.command(cls=SettingsCommand)
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("model_argument", metavar="[MODEL]", required=False)
@click.option("--model", help=f"A hub name or a folder.  [default: {DEFAULT_MODEL}]")
@_trtllm_names_option
@setting_options
def init(directory: Path, model_argument: str | None, trtllm_names: bool, **options: Any) -> None:
    """Write a Triton model repository for MODEL into DIRECTORY, with the settings given."""
    settings: dict[str, Any] = {"model": DEFAULT_MODEL} | given_settings(
        options | {"model": options["model"] or model_argument}
    )
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise SetupError(f"{directory} exists and is not an empty folder; name a new one.")
    open_draft(open_checkpoint(settings["model"], weights=False), Settings(**settings), weights=False)
    for name in settings.keys() & {"model", "tokenizer", "chat_template", "speculative_model"}:
        settings[name] = absolute_if_there(settings[name])
    if "tile_table" in settings:
        settings["tile_table"] = checked_setting(settings["tile_table"])
    if open_adapters(Settings(**settings)):
        paths = paths_by_name(settings["lora"])
        settings["lora"] = as_setting({name: absolute_if_there(path) for name, path in paths.items()})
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

    Only a plain tritonserver needs this: `steadylm serve` serves an older repository in full as it is.
    """
    ours = our_models(directory)
    if "llm" not in ours:
        raise SetupError(f"{directory} has no llm model of steadylm's; `steadylm init` writes a repository.")
    new_models = [name for name in TRTLLM_MODELS if name not in ours] if trtllm_names else []
    if taken := [name for name in new_models if (directory / name).exists()]:
        raise SetupError(f"{directory / taken[0]} is not steadylm's; move it away, or leave out --trtllm-names.")
    upgraded = upgraded_configs(directory, trtllm_names)
    try:
        for name, text in upgraded.items():
            _replace(directory / name / "config.pbtxt", text)
            click.echo(f"Upgraded {directory / name / 'config.pbtxt'}")
        for name in new_models:
            write_files(directory, TRTLLM_MODELS[name].files(name))
            click.echo(f"Wrote {directory / name}")
    except OSError as error:
        raise SetupError(f"{directory / name} cannot be written: {error.strerror}.") from None
    if not upgraded and not new_models:
        click.echo(f"{directory} is up to date.")


def _replace(path: Path, text: str) -> None:
    """A reader sees the old file or the new one. Its mode and owner stay, as does any link to it."""
    path = path.resolve()
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(descriptor)
        shutil.copymode(path, draft)
        with contextlib.suppress(PermissionError):
            os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
