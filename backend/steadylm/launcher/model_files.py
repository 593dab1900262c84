"""Fetches, checks and pins a model's files before Triton loads it."""

import contextlib
import dataclasses
import subprocess

import click

from steadylm.checkpoint.hub import needs_download, open_checkpoint
from steadylm.checkpoint.lora import snapshot_lora_adapters
from steadylm.checkpoint.pins import Pins, Reader
from steadylm.checkpoint.pooling import read_pooling_config
from steadylm.checkpoint.tensor_parallel import check_tp_size
from steadylm.config.settings import Settings
from steadylm.engine.messages import CODEC, LoadEngine
from steadylm.kernels.cuda.tile_table import resolve_tile_table
from steadylm.system.process import spawn_with_channel


def prepare_model_files(settings: Settings) -> Settings:
    """Downloads and pins the model, so that no later process needs the hub or this working directory."""
    click.echo(f"Opening {settings.model}", err=True)
    settings = dataclasses.replace(settings, tile_table=resolve_tile_table(settings.tile_table))
    settings = snapshot_lora_adapters(settings)  # so that a restarted Triton serves the same adapters
    inspect_before_fetching(settings)
    pins = Pins.of_server()
    for reader in (Reader.ENGINE, Reader.TOKENIZER):
        settings = pins.pin(settings, reader)
    check_tp_size(open_checkpoint(settings.model, weights=False), settings)
    return settings


def task_of(settings: Settings) -> str:
    """Returns "generate", "embed" or "score". This needs only the model's small files."""
    folder = open_checkpoint(settings.model, weights=False, revision=settings.revision).folder
    pooling = read_pooling_config(folder, settings)
    if pooling is None:
        return "generate"
    pooling.check_has_api()
    return pooling.task


def check_loadable(settings: Settings, quietly: bool = False) -> None:
    """Runs `engine/dry_run.py`. If the checkpoint cannot be served here, the command ends with the cause."""
    child, channel = spawn_with_channel(
        "steadylm.engine.dry_run", CODEC, stdout=subprocess.DEVNULL if quietly else None
    )
    with contextlib.closing(channel), contextlib.suppress(OSError):
        channel.send(LoadEngine("", settings, None, None))
    if child.wait():
        raise click.exceptions.Exit(1)


def inspect_before_fetching(settings: Settings) -> None:
    """Checks a hub model's headers, so that nobody waits for a download that will then be refused."""
    if needs_download(settings.model, settings.revision):
        check_loadable(settings, quietly=True)
