"""The stub of a GPU catches the mistakes that it is for, and `CudaDevice` runs against it. See `stub_cases.py`."""

import ast
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.on_stub import pytest_on_stub

CASES = Path(__file__).with_name("stub_cases.py")
TESTS = {
    node.name: ast.get_docstring(node)
    for node in ast.parse(CASES.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
}
PLANTED = [name for name in TESTS if name.startswith("test_planted")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """pytest's output, and each test's failure or None."""
    report = tmp_path_factory.mktemp("stub") / "report.xml"
    output = pytest_on_stub(CASES, "--noconftest", f"--junitxml={report}").stdout
    assert report.exists(), output
    return output, {case.get("name"): case.find("*") for case in ElementTree.parse(report).iter("testcase")}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_mistake_fails(run, name):
    _, failures = run
    assert failures[name] is not None
    assert TESTS[name] in failures[name].get("message")


@pytest.mark.parametrize("name", sorted(TESTS.keys() - {*PLANTED, "test_skipped"}))
def test_a_sound_case_passes(run, name):
    _, failures = run
    assert failures[name] is None, failures[name].text


def test_a_skipped_on_card_test_is_an_error(run):
    output, _ = run
    assert "ERROR: an on-card test was skipped: tests/perf/gpu/stub_cases.py::test_skipped" in output
