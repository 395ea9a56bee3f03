import threading

from fedexec.concurrency import alarms
from harness.processes import PATIENCE


def test_only_a_block_that_lasts_too_long_is_rung_for():
    late, ended, overdue = threading.Event(), threading.Event(), threading.Event()
    with alarms.after(1e300, late.set):
        with alarms.after(PATIENCE, ended.set):
            pass
        with alarms.after(0.01, overdue.set):
            assert overdue.wait(PATIENCE)
    assert not late.is_set() and not ended.is_set()
    assert not alarms._alarms._due


def test_an_alarm_may_ask_to_be_rung_again():
    answers, last = [True, True], threading.Event()
    with alarms.after(0.01, lambda: answers.pop() if answers else last.set()):
        assert last.wait(PATIENCE)
