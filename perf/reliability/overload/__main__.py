"""`python -m perf overload [MODEL]`"""

import math
import statistics
import sys

import click

from perf.load.raw_stream import Outcome
from perf.reliability.checks import Check, print_checks
from perf.reliability.overload.measure import Run, measure
from steadylm.config.settings import DEFAULT_MODEL
from steadylm.metrics.stats import percentiles
from tests.support.server import running_server

_MIN_THROUGHPUT, _MAX_REFUSAL_S, _MAX_MEMORY_GROWTH, _MAX_RECOVERY_S = 0.9, 0.5, 0.05, 5


def judge(run: Run) -> list[Check]:
    """The peak is the mean of those before and after, because the speed of a shared machine drifts."""
    before, during, after = (phase.tokens_per_s for phase in (run.peak_before, run.overload, run.peak_after))
    share = during / ((before + after) / 2 or math.nan)
    completed, refused = (run.overload.ended_as(outcome) for outcome in (Outcome.COMPLETED, Outcome.REFUSED))
    failed = sum(len(phase.ended_as(Outcome.FAILED)) for phase in (run.peak_before, run.overload, run.peak_after))
    median_s, high_s, most_s = percentiles((each.latency_s for each in refused), 0.5, 0.99, 1) or [math.nan] * 3
    tenth = len(run.memory_bytes) // 10
    early, late = (statistics.median(each) for each in (run.memory_bytes[tenth : 2 * tenth], run.memory_bytes[-tenth:]))
    return [
        Check(
            not failed,
            f"{len(run.overload.sent) / run.overload.duration_s:,.1f} requests a second offered:"
            f" {len(completed):,} completed, {len(refused):,} refused, {failed:,} failed",
        ),
        Check(
            share >= _MIN_THROUGHPUT,
            f"{during:,.0f} tokens a second completed, {share:.1%} of the peak ({_MIN_THROUGHPUT:.0%});"
            f" the peak was {before:,.0f} before and {after:,.0f} after",
        ),
        Check(
            high_s <= _MAX_REFUSAL_S,
            f"refusals took {median_s * 1000:.0f} ms at the median, {high_s * 1000:.0f} ms at the 99th percentile"
            f" ({_MAX_REFUSAL_S * 1000:.0f} ms), and {most_s * 1000:.0f} ms at most",
        ),
        Check(
            late / early - 1 <= _MAX_MEMORY_GROWTH,
            f"memory went from {early / 1e6:,.0f} to {late / 1e6:,.0f} MB ({_MAX_MEMORY_GROWTH:.0%} more)",
        ),
        Check(
            run.recovery_s <= _MAX_RECOVERY_S,
            f"latency was normal {run.recovery_s:.2f} s after the end ({_MAX_RECOVERY_S} s);"
            f" a lone request takes {run.idle_latency_s * 1000:.0f} ms",
        ),
        *(probes.check() for probes in run.probes),
    ]


@click.command(context_settings={"show_default": True})
@click.argument("model", default=DEFAULT_MODEL)
@click.option("--seconds", "overload_s", default=300.0, help="How long the overload lasts.")
@click.option("--peak-seconds", "peak_s", default=40.0, help="How long the peak is measured, before and again after.")
@click.option("--factor", default=10.0, help="The offered load, as a multiple of the peak.")
@click.option("--batch", default=16, help="The server's max_batch_size.")
@click.option("--queue", default=16, help="The server's max_queued_requests. It should hold a few seconds' work.")
def main(model: str, overload_s: float, peak_s: float, factor: float, batch: int, queue: int) -> None:
    """Offer a server of MODEL many times its peak throughput, as streamed completions."""
    flags = (f"--max_batch_size={batch}", f"--max_queued_requests={queue}", "--kv_cache_max_tokens=4096")
    with running_server(model, *flags) as server:
        run = measure(server, batch + queue // 2, peak_s, overload_s, factor)
    click.echo("Memory in MB, by tenths: " + " ".join(f"{each / 1e6:,.0f}" for each in run.memory_bytes[4::5]))
    sys.exit(not print_checks(judge(run)))


if __name__ == "__main__":
    main()
