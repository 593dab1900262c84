"""`steadylm audit`."""

import asyncio
import json
import random
import sys
from typing import TYPE_CHECKING, Any

import click

from steadylm.cli.admin import printable
from steadylm.cli.options import option
from steadylm.system.errors import SetupError

if TYPE_CHECKING:
    from steadylm.audit.client import Api, Target
    from steadylm.audit.conditions import Workload

_STEADY, _CHANGED, _INCOMPLETE = 0, 1, 2  # exit statuses, as in `diff`
_RESERVED_FIELDS = ("messages", "prompt", "n", "stream", "temperature")


def _parse_extra_body(_context: click.Context, _option: click.Parameter, text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise click.BadParameter("it must be a JSON object.")
    if reserved := [name for name in _RESERVED_FIELDS if name in fields]:
        raise click.BadParameter(f"it cannot set {reserved[0]}, which the audit depends on.")
    return fields


@click.command(context_settings={"show_default": True})
@option("--url", required=True, help="The server's base URL, such as http://localhost:8080/v1.")
@option("--model", help="The model to ask for. Default: the server's only model.")
@option("--api-key", envvar="STEADYLM_AUDIT_API_KEY", show_envvar=True, help="The server's API key.")
@option("--api", type=click.Choice(["chat", "completions"]), default="chat", help="The route to call.")
@option(
    "--prompts", type=click.IntRange(1, 256), default=8, help="Greedy prompts in each condition. As many are seeded."
)
@option("--max-tokens", type=click.IntRange(1, 4096), default=48, help="The length of each answer.")
@option("--concurrency", type=click.IntRange(2, 256), default=8, help="The most requests in progress at once.")
@option("--time-limit", type=click.IntRange(1, 86400), default=900, help="Seconds after which the audit gives up.")
@option("--seed", type=click.IntRange(0), help="Makes the prompts. Default: a random one, so that no cache has them.")
@option(
    "--extra-body",
    metavar="JSON",
    default="{}",
    callback=_parse_extra_body,
    help="Fields to add to each request. A null removes a field.",
)
def audit(
    url: str,
    model: str | None,
    api_key: str | None,
    api: "Api",
    prompts: int,
    max_tokens: int,
    concurrency: int,
    time_limit: int,
    seed: int | None,
    extra_body: dict[str, Any],
) -> None:
    """Test whether any OpenAI-compatible server's answers change with its load or its caches.

    The exit status is 0 if no answer changed, 1 if any did, and 2 if the audit could not be completed.
    """
    from steadylm.audit.client import Target, parse_base_url  # aiohttp is slow to import
    from steadylm.audit.conditions import Workload

    try:
        target = Target(parse_base_url(url), api_key, model, api, extra_body)
    except SetupError as error:
        raise click.UsageError(str(error)) from None
    workload = Workload(2 * prompts, max_tokens, concurrency, random.randrange(10**9) if seed is None else seed)
    sys.exit(asyncio.run(_run(target, workload, time_limit)))


async def _run(target: "Target", workload: "Workload", time_limit_s: int) -> int:
    """Prints each condition's rows as soon as it is complete, and returns the exit status."""
    from steadylm.audit import report
    from steadylm.audit.client import AuditClient, AuditError
    from steadylm.audit.conditions import Auditor

    conditions, problem = [], ""
    try:
        async with asyncio.timeout(time_limit_s), AuditClient.connect(target) as client:
            click.echo(
                f"Auditing {client.model!r} with {workload.num_requests} requests of up to {workload.max_tokens}"
                f" tokens, at most {workload.concurrency} at a time (--seed {workload.seed}).\n"
            )
            click.echo(report.TABLE_HEADER)
            async for condition in Auditor(client, workload).run():
                conditions.append(condition)
                click.echo("\n".join(report.table_rows(condition)))
    except AuditError as error:
        problem = printable(str(error))
    except TimeoutError:
        problem = f"It has taken {time_limit_s} s; raise --time-limit, or lower --prompts or --max-tokens."
    except asyncio.CancelledError:  # Ctrl-C, for which click would exit with the status that means "changed"
        problem = "It was interrupted."
    if conditions:
        click.echo("\n" + "\n".join(report.summary(conditions)))
    if problem:
        click.echo(f"steadylm: The audit is incomplete. {problem}", err=True)
    if report.count_changed(conditions):
        return _CHANGED
    return _INCOMPLETE if problem else _STEADY
