import multiprocessing
import os
from collections import Counter

import click

from tests.simulation.world import REQUESTS_PER_SEED, simulate


@click.command(context_settings={"show_default": True})
@click.option("--requests", default=1_000_000, help=f"Accepted requests in all; each seed has {REQUESTS_PER_SEED}.")
@click.option("--first-seed", default=0)
@click.option("--processes", default=len(os.sched_getaffinity(0)))
def main(requests, first_seed, processes):
    """Drive the scheduler and the request records through seeded bad luck, checking them at every step."""
    seeds = range(first_seed, first_seed + -(-requests // REQUESTS_PER_SEED))
    with multiprocessing.Pool(processes) as pool:
        counts = sum(pool.imap_unordered(simulate, seeds), Counter())
    click.echo(f"No violation in seeds {seeds[0]} to {seeds[-1]}.")
    for name, count in counts.most_common():
        click.echo(f"{count:12,} {name}")


if __name__ == "__main__":
    main()
