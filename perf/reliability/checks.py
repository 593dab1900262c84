"""The verdict of a reliability benchmark."""

from collections.abc import Sequence
from typing import NamedTuple

import click


class Check(NamedTuple):
    passed: bool
    text: str


def print_checks(checks: Sequence[Check]) -> bool:
    """Returns whether all of them passed."""
    for check in checks:
        click.echo(f"{'pass' if check.passed else 'FAIL'}  {check.text}")
    return all(check.passed for check in checks)
