import time

from lightning_gpustats._util.backoff import Backoff, Milestones, RestWhileUnchanged


def test_a_timer_doubles_up_to_its_longest():
    second = 0
    timer = Backoff(0.0, longest_s=4.0, now=lambda: second)
    due = []
    for second in range(1, 17):
        if timer.is_due():
            due.append(second)
    assert due == [1, 2, 4, 8, 12, 16]


def test_a_timer_may_grow_faster():
    second = 0
    timer = Backoff(1.0, now=lambda: second, growth=3)
    due = []
    for second in range(1, 90):
        if timer.is_due():
            due.append(second)
    assert due == [1, 4, 13, 40, 70]


def test_a_level_is_read_at_every_tick_only_while_it_changes(monkeypatch):
    tick = 0
    monkeypatch.setattr(time, "monotonic", lambda: tick / 2)
    timing = RestWhileUnchanged()
    read = []
    for tick in range(20):
        if timing.is_due():
            read.append(tick)
            timing.note(min(max(tick, 7), 12))
    assert read == [0, 1, 5, 9, 10, 11, 12, 13, 17]


def test_milestones_grow_from_the_count_that_reached_the_last():
    milestones = Milestones(2, first=3)
    assert [count for count in (1, 3, 5, 7, 13, 14) if milestones.is_due(count)] == [3, 7, 14]


def test_early_milestones_keep_their_least_gap():
    milestones = Milestones(1.5, first=1, least_gap=3)
    assert [count for count in range(20) if milestones.is_due(count)] == [1, 4, 7, 11, 17]
