from steadylm.serving.triton_workarounds import Backlog


def sent_until_full(backlog, now_s):
    numbers = []
    while len(numbers) < 164 and not backlog.is_full(now_s):
        numbers.append(backlog.next_number())
    return numbers


def test_replies_wait_for_receipts_but_not_for_ever_and_not_if_none_has_ever_come():
    backlog = Backlog()
    unchecked = sent_until_full(backlog, 0)
    assert len(unchecked) == 164
    backlog.on_receipt(72)
    assert sent_until_full(backlog, 0.1) == [165, 166, 167, 168]
    backlog.on_receipt(96)
    assert len(sent_until_full(backlog, 0.2)) == 24
    assert [len(sent_until_full(backlog, now_s)) for now_s in (1.1, 1.3, 1.4)] == [0, 8, 0]
