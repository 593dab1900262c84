"""`top` without a server. tests/failures/test_diagnosis.py has it with one, and in a terminal."""

import io
import socket
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console

from steadylm.cli.top import TopScreen
from steadylm.metrics.findings import Finding
from steadylm.metrics.status import LatencyPercentiles, RequestStatus, ServerStatus
from steadylm.system.errors import SetupError
from tests.support.observing import run_cli

HOSTILE = "[/b]\x1b]0;x\x07\x9b2J\r\n\u202e你好"
SLOW = LatencyPercentiles(0.0005, 119, 7000)
REQUESTS = [
    RequestStatus(
        f"{n:08x}", HOSTILE, "preempted", "reservations", 3599, 1, 131072, 0, 131072, 1234.5, 8192, 0, "a", HOSTILE
    )
    for n in range(100)
]
FINDINGS = [Finding("rule", HOSTILE + " word" * 40, "Do this.", "")] * 11
STATUS = ServerStatus(
    HOSTILE,
    9e5,
    HOSTILE,
    99999,
    999999,
    999,
    SLOW,
    SLOW,
    SLOW,
    1,
    2,
    1,
    4096,
    4096,
    4096,
    10**11,
    600,
    1e9,
    0,
    [],
    5000,
    REQUESTS,
)


def shown(screen, width=80, height=24):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(screen)
    return console.file.getvalue().split("\n")[:-1]


def test_a_model_without_a_kv_cache_is_shown():
    lines = shown(TopScreen(replace(STATUS, used_blocks=0, num_blocks=0)))
    assert ["KV", "cache", "none"] in [line.split()[:3] for line in lines]


@pytest.mark.parametrize("findings", [[], FINDINGS], ids=["well", "unwell"])
def test_the_screen_fits_follows_the_selection_and_is_harmless(findings):
    screen = TopScreen(replace(STATUS, findings=findings))
    for _ in range(61):
        screen.press("j")
    lines = shown(screen)
    assert (len(lines), max(map(cell_len, lines))) == (24, 80)
    assert all(line.isprintable() for line in lines)
    selected = ["0000003c", "preempted", "60min", "131072", "131072", "1234", "8192", "reservations"]
    assert selected in [line.split()[:8] for line in lines]
    assert "5,000 live" in lines[-1]
    assert shown(screen, width=10, height=3)


def test_a_cancel_needs_a_yes_and_stays_with_its_request_when_the_list_shifts():
    screen = TopScreen(STATUS)
    assert [screen.press(key) for key in "cyjjcny"] == [None] * 7
    screen.press("c")
    screen.status = replace(STATUS, requests=REQUESTS[2:])
    assert screen.press("y") == "00000001"
    assert [screen.press(key) for key in "cy"] == [None, None]


@pytest.mark.parametrize("url", ["ftp://a:1", "http://", "a:port", "http://a:1/status", "http://me@a:1", "http://[::1"])
def test_a_wrong_url_is_refused(url):
    with pytest.raises(SetupError, match="--url must be"):
        run_cli("top", "--url", url)


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_server_that_is_not_there_is_named_and_no_file_is_left(scheme, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(SetupError, match=f"Cannot ask {address}: "):
            run_cli("trace", tmp_path / "trace.json", "--url", f"{scheme}://{address}")
    assert not list(tmp_path.iterdir())


def test_refusals_take_one_line_with_the_commonest_reason_first():
    assert not any("Refused" in line for line in shown(TopScreen(replace(STATUS, refused={"overloaded": 0}))))
    refused = {"not_found": 3, "internal": 0, "overloaded": 1200, HOSTILE * 9: 1}
    lines = shown(TopScreen(replace(STATUS, refused_per_s=2.5, refused=refused)))
    assert any(line.startswith("Refused  2.5 a second; so far 1,200 overloaded, 3 not_found, 1 ") for line in lines)
    assert (len(lines), max(map(cell_len, lines)), all(line.isprintable() for line in lines)) == (24, 80, True)
