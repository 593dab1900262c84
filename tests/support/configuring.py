"""Reading a command line's settings in this process."""

import pytest

from steadylm.cli.check import check
from steadylm.cli.options import read_configuration
from steadylm.core.errors import SetupError
from steadylm.serving.repository import write_repository


def configured(*arguments, command=check):
    options = command.make_context(command.name, list(map(str, arguments))).params
    return read_configuration(options, options.get("model_repository"))


def refusals(*arguments):
    with pytest.raises(SetupError) as error:
        configured(*arguments)
    lines = [line.strip() for line in str(error.value).splitlines()]
    return lines[1:] or lines


def yaml_flags(folder, content):
    path = folder / "settings.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return ["--config", str(path)]


def repository_flags(folder, **parameters):
    write_repository(folder / "repository", parameters)
    return ["--model-repository", str(folder / "repository")]
