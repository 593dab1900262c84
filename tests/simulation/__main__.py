import multiprocessing
import os
from collections import Counter

import click

from tests.simulation.beam_world import BeamWorld
from tests.simulation.hybrid_world import HybridBeamWorld, HybridImageWorld, HybridPoolingWorld, HybridWorld
from tests.simulation.image_world import ImageWorld
from tests.simulation.pooling_world import DecoderPoolingWorld, EncoderWorld
from tests.simulation.replay_world import HybridReplayWorld, ImageReplayWorld, ReplayWorld
from tests.simulation.world import World

_HYBRID_WORLDS = HybridWorld, HybridBeamWorld, HybridPoolingWorld, HybridImageWorld
_REPLAY_WORLDS = ReplayWorld, HybridReplayWorld, ImageReplayWorld
WORLDS = {
    world.workload: world
    for world in (World, BeamWorld, DecoderPoolingWorld, EncoderWorld, ImageWorld, *_HYBRID_WORLDS, *_REPLAY_WORLDS)
}


@click.command(context_settings={"show_default": True})
@click.option("--workload", type=click.Choice(list(WORLDS)), default=World.workload)
@click.option("--requests", default=1_000_000, help="Accepted requests in all, rounded up to whole seeds.")
@click.option("--first-seed", default=0)
@click.option("--processes", default=len(os.sched_getaffinity(0)))
def main(workload, requests, first_seed, processes):
    """Drive the scheduler and the request records through seeded bad luck, checking them at every step."""
    world = WORLDS[workload]
    seeds = range(first_seed, first_seed + -(-requests // world.requests_per_seed))
    with multiprocessing.Pool(processes) as pool:
        counts = sum(pool.imap_unordered(world.simulate, seeds), Counter())
    click.echo(f"No violation in seeds {seeds[0]} to {seeds[-1]}.")
    for name, count in counts.most_common():
        click.echo(f"{count:12,} {name}")


if __name__ == "__main__":
    main()
