"""The CPU time that work of ours may spend."""

from types import SimpleNamespace

from lightning_gpustats._util import clock


def test_it_is_spent_once_and_then_comes_back_slowly(monkeypatch):
    spent = SimpleNamespace(wall_s=0.0, cpu_s=0.0)
    timers = SimpleNamespace(monotonic=lambda: spent.wall_s, thread_time=lambda: spent.cpu_s)
    monkeypatch.setattr(clock, "time", timers)
    allowance = clock.CpuAllowance(1.0, 0.005)

    def cpu_s_within(seconds):
        before_s = spent.cpu_s
        for _ in range(seconds * 20):
            if allowance.is_left():
                with allowance:
                    spent.cpu_s += 0.01
            spent.wall_s += 0.05
        return spent.cpu_s - before_s

    assert 1.0 <= cpu_s_within(10) <= 1.1
    assert 0.4 <= cpu_s_within(100) <= 0.6
    spent.wall_s += 10_000
    assert 1.0 <= cpu_s_within(10) <= 1.1
