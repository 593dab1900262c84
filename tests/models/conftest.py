from functools import cache

import pytest

from tests.support.architectures import ARCHITECTURES, VARIANTS, write_checkpoint


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """A function from the name of an architecture or variant to its checkpoint's folder, which no test may change."""
    return cache(lambda name: write_checkpoint(tmp_path_factory.mktemp(name), **(ARCHITECTURES | VARIANTS)[name]))
