"""A pytest plugin that runs tests written for a GPU against the stub, to find mistakes before a GPU's time is spent.

    pytest -p perf.gpu.stub.pytest_plugin -m on_card tests/kernels

No kernel runs, so values cannot be compared. `torch.equal` and `assert_close` check only devices, shapes and types.
A failed `assert` is passed over if it may rest on a placeholder (see `tensors.py`), and the test goes on to its end.
"""

import ast
import contextlib
import sys
from collections.abc import Callable, Generator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.testing._comparison import TensorLikePair

from perf.gpu.stub.launcher import LaunchError, Stub, install
from perf.gpu.stub.tensors import Memory
from perf.gpu.stub.torch_cuda import pretend_cuda

_LAYOUT = {"shape", "dtype"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--capability", type=int, default=90, help="The compute capability of the stub, such as 80.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """The GPU must be there before any conftest looks for it."""
    for_the_run = contextlib.ExitStack()
    early_config.add_cleanup(for_the_run.close)
    stub = install(early_config.known_args_namespace.capability)
    run = _StubRun(stub, for_the_run.enter_context(pretend_cuda(stub)))
    early_config.pluginmanager.register(run)
    sys.meta_path.insert(0, _TestFinder(run))
    compare_values = run.unless_placeholders(TensorLikePair._compare_values)
    for_the_run.enter_context(mock.patch.object(TensorLikePair, "_compare_values", compare_values))


class _StubRun:
    def __init__(self, stub: Stub, memory: Memory) -> None:
        self._stub, self._memory = stub, memory
        self._read_before_test = self._excused = 0
        self._on_card_passed = 0
        self._on_card_skipped: list[str] = []
        self._cut_short: list[str] = []
        stub.device.placeholder = self._download

    @pytest.fixture
    def stub(self) -> Stub:
        return self._stub

    def reads(self) -> int:
        return self._memory.placeholders_read

    def excuses(self, read_before_assert: int, of_layout: bool) -> bool:
        """Whether a failed assertion may rest on a placeholder: one that it read, or one that its test read earlier.

        An assertion that names a shape or a type is excused only by what it read itself.
        """
        excused = self.reads() > (read_before_assert if of_layout else self._read_before_test)
        self._excused += excused
        return excused

    def unless_placeholders(self, compare_values: Callable[..., None]) -> Callable[..., None]:
        """`assert_close` calls this last, when it has compared the shapes, types and devices."""

        def compare(pair: TensorLikePair, actual: Tensor, expected: Tensor) -> None:
            if not self._memory.is_placeholder(actual) and not self._memory.is_placeholder(expected):
                compare_values(pair, actual, expected)

        return compare

    def _download(self, tensor: Tensor) -> Tensor:
        self._memory.placeholders_read += 1
        return torch.full(tensor.shape, 7, dtype=tensor.dtype)

    def pytest_runtest_setup(self) -> None:
        self._read_before_test = self.reads()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """An on-card test must reach its end. Any other does so in the interpreter, and may trip on a placeholder."""
        try:
            yield
        except LaunchError:
            raise
        except Exception:
            if item.get_closest_marker("on_card") or self.reads() == self._read_before_test:
                raise
            self._cut_short.append(item.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if "on_card" in report.keywords:
            if report.skipped:
                self._on_card_skipped.append(report.nodeid)
            elif report.passed and report.when == "call":
                self._on_card_passed += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._on_card_skipped or not self._on_card_passed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        write, stub = terminalreporter.write_line, self._stub
        for name in self._cut_short:
            write(f"Stopped at a placeholder: {name}")
        for name in self._on_card_skipped:
            write(f"ERROR: an on-card test was skipped: {name}")
        if not self._on_card_passed:
            write("ERROR: no on-card test passed")
        write(
            f"{self._on_card_passed} on-card tests ran against the stub. In all, {stub.launched.total()} launches of"
            f" {len(stub.variants)} variants were checked, and {self._excused} assertions on values were passed over."
        )


class _TestFinder:
    """Imports the tests and their helpers through `_TestLoader`."""

    def __init__(self, run: _StubRun) -> None:
        self._run = run

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("tests.") and not name.rpartition(".")[2].startswith("test_"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _TestLoader(name, spec.loader.path, self._run)
        return spec


class _TestLoader(SourceFileLoader):
    """Rewrites each `assert`, and keeps the result out of the bytecode cache."""

    def __init__(self, name: str, path: str, run: _StubRun) -> None:
        super().__init__(name, path)
        self._run = run

    def get_code(self, fullname: str) -> CodeType:
        tree = _ExcusableAsserts().visit(ast.parse(self.get_data(self.path), self.path))
        code: CodeType = compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)
        return code

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["_stub_run"] = self._run
        super().exec_module(module)


class _ExcusableAsserts(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        of_layout = any(isinstance(each, ast.Attribute) and each.attr in _LAYOUT for each in ast.walk(node.test))
        before = ast.parse("_stub_reads = _stub_run.reads()").body[0]
        excuse = ast.parse(f"_stub_run.excuses(_stub_reads, {of_layout})", mode="eval").body
        for each in (*ast.walk(before), *ast.walk(excuse)):
            ast.copy_location(each, node)
        node.test = ast.BoolOp(ast.Or(), [node.test, excuse])
        return [before, node]
