"""The `verify` command."""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from steadylm.cli.admin import AdminClient, RefusedByServer, admin_client, printable
from steadylm.cli.options import SettingsCommand, api_key_option, option, server_sources, setting_options
from steadylm.config.settings import SETTINGS, Settings
from steadylm.config.sources import RawSetting, SettingSource, resolve_settings
from steadylm.protocol.fingerprint import settings_of
from steadylm.system.errors import SetupError

if TYPE_CHECKING:
    from steadylm.gateway.receipts.format import Receipt

_show = partial(click.echo, err=True)


@click.command(cls=SettingsCommand)
@click.argument("file", type=click.Path(path_type=Path, readable=False, allow_dash=True))
@click.argument("model", required=False)
@option(
    "--url",
    default="http://127.0.0.1:9000",
    show_default=True,
    envvar="STEADYLM_URL",
    help="The gateway of a running server. With this flag, MODEL is a name that the server serves.",
)
@api_key_option("The gateway's API key.")
@setting_options
def verify(file: Path, url: str, api_key: str | None, **options: Any) -> None:
    """Check the receipts in FILE, each in one prefill. The exit status is 0 only if all of them verify.

    FILE has receipts, whole responses, streams or a batch's output. - is stdin.

    With MODEL, a private server checks them, and takes the defaults of its settings from the first receipt. Otherwise
    the server at --url does.
    """
    # These load pydantic and grpc, which are slow to import.
    from steadylm.offline.private_server import PrivateServer
    from steadylm.offline.receipt_check import CannotCheck, check_all, read_receipt
    from steadylm.offline.saved_responses import ReceiptFile

    typed = resolve_settings(*(source for source in server_sources(options) if source.kind != "variable")).values
    has_url = click.get_current_context().get_parameter_source("url") is ParameterSource.COMMANDLINE
    starts_server = "model" in typed and not has_url
    if not starts_server and (names := sorted(typed.keys() - {"model"})):
        raise click.UsageError(f"--{names[0]} is a setting for a private server; give MODEL, and no --url.")

    responses, first, cause = ReceiptFile(file), None, "it is empty"
    for saved in responses:  # to the end, so that broken JSON is refused before a model is loaded
        try:
            first = first or read_receipt(saved)
        except CannotCheck as error:
            cause = f"at {saved.label}, {error}"
    if first is None:
        raise SetupError(printable(f"{responses.name} has no receipt that can be checked: {cause}."))

    def ask_server(client: AdminClient, receipt: "Receipt") -> str:
        body = {
            "model": None if starts_server else typed.get("model"),
            "receipt": receipt.model_dump(exclude_defaults=True),
        }
        try:
            return client.verify(json.dumps(body, ensure_ascii=False, separators=(",", ":")))
        except RefusedByServer as error:
            raise CannotCheck(str(error)) from None

    counts: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        if starts_server:
            server = PrivateServer(_private_settings(first.fingerprint_parts, options), _show)
            url = stack.enter_context(contextlib.closing(server)).gateway_address
        client = stack.enter_context(admin_client(url, None if starts_server else api_key))
        for result in check_all(responses, partial(ask_server, client)):
            counts[result.status] += 1
            lines = [f"{result.label}: {result.status}", *result.details]
            click.echo("\n  ".join(map(printable, lines)))
    if counts.total() > 1:
        click.echo(f"Of {counts.total():,}: {', '.join(f'{count:,} {status}' for status, count in counts.items())}.")
    if counts["verified"] < counts.total():
        sys.exit(1)
    _show(
        "This model gives these answers to the requests in the receipts. A receipt does not show who made it, or when."
    )


def _private_settings(parts: Mapping[str, str], options: Mapping[str, Any]) -> Settings:
    """The user's own settings override the receipt's. A receipt names no path and no model: see `settings_of`."""
    from steadylm.offline.private_server import offline_settings

    own_sources = server_sources(options)
    own = resolve_settings(*own_sources).values
    taken = {name: text for name, text in settings_of(parts).items() if name not in own}
    given = [RawSetting(name, text, f"the receipt's {name}") for name, text in taken.items()]
    resolved = resolve_settings(SettingSource("receipt", given), *own_sources)
    for notice in resolved.notices:
        _show(notice)
    if unusual := [name for name in taken if resolved.values.get(name) not in (None, SETTINGS[name].default)]:
        _show(printable(f"Settings from the receipt: {', '.join(f'{name} {taken[name]}' for name in unusual)}."))
    return offline_settings(resolved)
