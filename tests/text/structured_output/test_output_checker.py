import contextlib
import threading

from steadylm.text.structured_output import output_checker
from steadylm.text.structured_output.output_checker import FinishedOutput, OutputChecker
from steadylm.text.tool_parsers.output_format import OutputFormat


def unique(text):
    return FinishedOutput("json_schema", '{"uniqueItems": true}', text, "")


def test_owners_take_turns_and_a_cancelled_check_does_not_run():
    order, has_begun, may_go_on = [], threading.Event(), threading.Event()

    def start(owner, text):
        def read_output():
            order.append(owner)
            has_begun.set()
            may_go_on.wait()
            return unique(text)

        return checker.start(owner, read_output)

    with contextlib.closing(OutputChecker(OutputFormat())) as checker:
        start("flooder", "[1]")
        has_begun.wait()
        flood = [start("flooder", "[1, 1]") for _ in range(4)]
        polite = start("polite", "[1, 2]")
        assert flood[1].cancel()
        may_go_on.set()
        assert flood[-1].result().startswith("schema_mismatch: uniqueItems")
        assert polite.result() is None
    assert order == ["flooder", "flooder", "polite", "flooder", "flooder"]


def test_an_output_that_has_waited_too_long_is_never_passed_as_valid(monkeypatch):
    monkeypatch.setattr(output_checker, "MAX_QUEUE_WAIT_S", -1)
    with contextlib.closing(OutputChecker(OutputFormat())) as checker:
        assert "could not be checked" in checker.start("", lambda: unique("[1, 2]")).result()
