"""Reading a command line's settings in this process."""

import pytest

from steadylm.cli.options import resolve_options
from steadylm.cli.serve import check
from steadylm.serving.repository import write_repository
from steadylm.system.errors import SetupError


def parse_configuration(*arguments, command=check):
    options = command.make_context(command.name, list(map(str, arguments))).params
    return resolve_options(options, options.get("model_repository"))


def setup_errors(*arguments):
    with pytest.raises(SetupError) as error:
        parse_configuration(*arguments)
    lines = [line.strip() for line in str(error.value).splitlines()]
    return lines[1:] or lines


def yaml_flags(folder, content):
    path = folder / "settings.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return ["--config", str(path)]


def repository_flags(folder, **parameters):
    write_repository(folder / "repository", parameters)
    return ["--model-repository", str(folder / "repository")]
