import threading
from dataclasses import replace

from steadylm.engine.grammar_queue import GrammarQueue
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.scheduler import Scheduler
from tests.support.engines import make_request
from tests.support.waiting import wait_until


class SlowCompiler:
    def __init__(self):
        self.may_finish, self.compiled = threading.Event(), []

    def create_matcher(self, grammar, output_ids):
        self.may_finish.wait(30)
        self.compiled.append(grammar)
        return grammar


def test_compiling_holds_up_no_other_request_and_few_matchers_exist_at_once():
    scheduler, compiler = Scheduler(Capacity(2, 16, 16, 4, 4)), SlowCompiler()
    queue, plain = GrammarQueue(scheduler, compiler), make_request([1])
    structured = [make_request([1], grammar=str(index)) for index in range(10)]
    for each in (*structured, plain):
        queue.add(each)
    queue.promote_ready()
    assert list(scheduler.sequences) == [plain.id]

    for each in (structured[0], structured[1], structured[9], structured[9]):
        queue.cancel(each.id)
    compiler.may_finish.set()
    wait_until(lambda: queue.promote_ready() or len(queue) == 3)
    assert [each.matcher for each in scheduler.waiting] == [None, "2", "3", "4", "5"]
    assert not {"1", "6"} & set(compiler.compiled)

    for each in structured:
        queue.cancel(each.id)
    assert (len(queue), list(scheduler.sequences)) == (0, [plain.id])


def test_a_flood_of_grammars_leaves_matchers_for_a_higher_priority_and_for_another_user():
    scheduler, compiler = Scheduler(Capacity(2, 16, 16, 4, 4)), SlowCompiler()
    queue = GrammarQueue(scheduler, compiler)
    compiler.may_finish.set()
    for _ in range(10):
        queue.add(make_request([1], grammar="flood"))
    wait_until(lambda: queue.promote_ready() or len(queue) == 6)
    queue.add(replace(make_request([1], grammar="polite"), user="polite"))
    queue.add(replace(make_request([1], grammar="urgent"), priority=1))
    wait_until(lambda: queue.promote_ready() or len(queue) == 6)
    assert [each.matcher for each in scheduler.waiting] == ["urgent", "flood", "polite", "flood", "flood", "flood"]
