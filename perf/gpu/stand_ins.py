"""Prepares a process for a run without a card: Triton's interpreter for a toy run, and the stub for a dry run."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import triton

from perf.gpu.job import Job

_for_good = contextlib.ExitStack()


@functools.cache
def stand_in_for_a_card(toy: bool, dry_run: bool) -> None:
    """Takes effect once, for the rest of the process. On a card it does nothing."""
    if toy and _has_old_interpreter():
        _mend_interpreter()
    if dry_run:
        from perf.gpu.stub.launcher import install
        from perf.gpu.stub.torch_cuda import pretend_cuda
        from steadylm.engine import builder
        from steadylm.runner.device import open_device

        _for_good.enter_context(pretend_cuda(install()))
        vars(builder)["open_device"] = open_device  # the real `CudaDevice`, in place of the stub's own
        # The stub skips host arithmetic on large tensors, so it cannot tell whether an adapter's values are finite.
        _for_good.enter_context(mock.patch("steadylm.models.lora._check_finite"))


@contextlib.contextmanager
def stand_in_for_children(job: Job) -> Iterator[None]:
    """Python processes that are started within get the same stand-in, through `sitecustomize`."""
    variables = {}
    if job.dry_run or (job.toy and _has_old_interpreter()):
        (job.scratch / "sitecustomize.py").write_text(
            f"from {__name__} import stand_in_for_a_card\nstand_in_for_a_card({job.toy}, {job.dry_run})\n"
        )
        variables["PYTHONPATH"] = os.pathsep.join([str(job.scratch), os.getcwd(), os.environ["PYTHONPATH"]])
    with mock.patch.dict(os.environ, variables):
        yield


def fewer_graphs() -> contextlib.AbstractContextManager[object]:
    """Engines that are made within capture only their smallest and largest token buckets, to shorten a dry run."""
    from steadylm.runner import cuda_graphs

    token_buckets = cuda_graphs.token_buckets

    def smallest_and_largest(*arguments: Any) -> list[int]:
        buckets = token_buckets(*arguments)
        return buckets[:1] + buckets[1:][-1:]

    return mock.patch.object(cuda_graphs, "token_buckets", smallest_and_largest)


def _has_old_interpreter() -> bool:
    return bool(triton.__version__.startswith("3.6."))


def _mend_interpreter() -> None:
    """Triton 3.6 calls `int` on a loop's bound, an array of one element. NumPy 2.5 refuses that."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
