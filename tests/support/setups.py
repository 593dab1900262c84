"""Serves each reported set-up, with the reported number of ranks, on a tiny model of the reported family."""

import contextlib

from steadylm.serving.repository import write_repository
from tests.support.architectures import ARCHITECTURES, VARIANTS, write_checkpoint
from tests.support.deepseek import write_deepseek
from tests.support.quantized import write_quantized
from tests.support.reported_setups import SETUPS
from tests.support.server import running_server


def _deepseek(scheme, **options):
    return lambda folder: write_quantized(write_deepseek(folder / "plain", **options), folder, scheme).folder


def _written(config, **options):
    return lambda folder: write_checkpoint(folder / "model", **config | options)


_MODELS = {
    "slots": _deepseek("modelopt-nvfp4", predictable=True),
    "cancels": _deepseek("deepseek-fp8"),
    "serial": _written(ARCHITECTURES["gemma3"], max_position_embeddings=8192),
    "runaway": _written(VARIANTS["mistral-nemo"]),
    "deadly request": _written(VARIANTS["gemma3-multimodal"]),
}


@contextlib.contextmanager
def running_setup(name, folder, *more_flags):
    setup = SETUPS[name]
    flags = [*setup.arguments(folder), *more_flags]
    if setup.parameters:
        write_repository(folder / "repository", setup.parameters)
        flags += ["--model-repository", folder / "repository"]
    with running_server(_MODELS[name.partition(",")[0]](folder), *flags) as server:
        yield server
