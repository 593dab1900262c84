import itertools

from steadylm.protocol.outputs import WaitReason
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import ModelRunnerOutput
from steadylm.scheduler.scheduler import Scheduler


class Bench:
    def __init__(self, slots):
        self.scheduler, self._ids = Scheduler(Capacity(16, 64, 64, 512, 4), num_lora_slots=slots), itertools.count()

    def schedule(self, *adapters, max_tokens=50):
        for adapter in adapters:
            number = next(self._ids)
            self.scheduler.add(SequenceRequest(number, number, 0, (5,), SamplingParams(max_tokens), lora_name=adapter))
        return self.scheduler.schedule()

    def finish(self, plan):
        count = int(plan.sampled.sum())
        self.stats = self.scheduler.complete(plan, ModelRunnerOutput([7] * count, [0.0] * count)).stats
        return [(each.request.lora_name, each.lora_slot) for each in plan.admissions]

    def step(self, *adapters, **options):
        """Runs one step. Returns the adapter and the LoRA slot of each sequence that it admitted."""
        return self.finish(self.schedule(*adapters, **options))


def test_those_that_need_no_new_slot_pass_one_that_waits_but_for_users_of_the_oldest():
    bench = Bench(slots=2)
    assert bench.step("x", "y", "x") == [("x", 0), ("y", 1), ("x", 0)]
    assert bench.step("z", "x", "", "y") == [("", None), ("y", 1)]
    assert bench.stats.waiting_for is WaitReason.LORA_SLOT


def test_a_steady_stream_for_the_loaded_adapters_starves_no_other():
    bench = Bench(slots=2)
    bench.step("x", "y", max_tokens=3)
    admitted = bench.step("z") + [each for _ in range(2) for each in bench.step("x", "y", max_tokens=3)]
    assert ("z", 0) in admitted


def test_a_slot_that_a_step_in_flight_uses_is_not_free():
    bench = Bench(slots=1)
    in_flight = bench.schedule("x")
    bench.scheduler.cancel(0)
    assert not bench.schedule("y").admissions
    bench.finish(in_flight)
    assert bench.step() == [("y", 0)]


def test_the_adapter_that_was_used_longest_ago_makes_room():
    bench = Bench(slots=2)
    assert [bench.step(name, max_tokens=1)[0][1] for name in "xyxzxy"] == [0, 1, 0, 1, 0, 1]
