"""Asks the gateway for receipts, and has them checked by /v1/verify and by `steadylm verify`."""

import json

from click.testing import CliRunner

from steadylm.cli.verify import verify
from tests.support.openai import call_gateway

COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"


def saved_response(server, path, body):
    """The text that `curl` would save: a whole response, or a stream of events."""
    response = call_gateway(server, path, body | {"return_receipt": True})
    assert response.status == 200, response.text
    return response.text


def get_receipt(server, path, body):
    return json.loads(saved_response(server, path, body))["receipt"]


def get_verdict(server, receipt, **fields):
    response = call_gateway(server, "/v1/verify", {"receipt": receipt} | fields)
    assert response.status == 200, response.text
    return response.json()


def difference_kinds(server, receipt, **fields):
    verdict = get_verdict(server, receipt, **fields)
    assert verdict["verified"] == (not verdict["differences"])
    return [difference["kind"] for difference in verdict["differences"]]


def run_verify(server, folder, contents, *flags):
    """Saves `contents` as a file, and returns the command's status and output. A `SetupError` is raised."""
    (path := folder / "saved.json").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    result = CliRunner().invoke(verify, [str(path), "--url", server.gateway, *flags], catch_exceptions=False)
    return result.exit_code, result.stdout


def assert_verifies(server, folder, path, body):
    """Whole and streamed. Returns what was saved of each."""
    saved = [saved_response(server, path, body | {"stream": stream}) for stream in (False, True)]
    status, output = run_verify(server, folder, "\n".join(saved))
    assert (status, output.splitlines()[-1]) == (0, "Of 2: 2 verified."), output
    return saved


def with_fingerprint_of(other, receipt):
    """The receipt as a forger would edit it, to match the server that made `other`."""
    return receipt | {name: other[name] for name in ("system_fingerprint", "fingerprint_parts")}
