import re
import threading

import pytest

from lightning_gpustats import section
from tests.helpers import Fit, Model, about, device_work, host_work, loader


def each_step(work):
    class Working(Model):
        def loss(self, batch):
            work()
            return super().loss(batch)

        def validation_step(self, batch, batch_idx):
            work()

    return Working()


def sections_of(run):
    return {key: points[19] for key, points in run.series.items() if key.startswith("section/")}


def test_nested_repeated_decorated_and_recursive(clock):
    @section("fetch/remote")
    def remote(depth):
        host_work(4)
        return remote(depth - 1) if depth else "rows"

    def work():
        with section("fetch"):
            host_work(10)
            assert [remote(1), remote(0)] == ["rows", "rows"]

    run = Fit(each_step(work), val=loader(), val_check_interval=2)
    assert sections_of(run) == {"section/fetch_ms": about(22), "section/fetch/remote_ms": about(12)}
    assert run.summary.ranks[0].sections_ms == {"fetch": about(22), "fetch/remote": about(12)}
    assert remote.__name__ == "remote"


def test_either_clock(gpu):
    def work():
        with section("launch"), section("kernels", clock="device"):
            host_work(5)
            device_work(40)

    assert sections_of(Fit(each_step(work))) == {
        "section/launch_ms": about(5),
        "section/kernels_ms": about(45),
    }


def test_many_device_sections_do_not_use_up_the_events(gpu):
    def work():
        for _ in range(150):
            with section("layer", clock="device"):
                device_work(0.2)

    rank = Fit(each_step(work), loader(60), log_every_n_steps=50).summary.ranks[0]
    assert (rank.steady_steps, rank.sections_ms) == (57, {"layer": about(30)})


def test_a_helper_thread_has_the_hosts_clock_alone(gpu, said):
    def prefetch():
        with section("prefetch"), section("copy", clock="device"):
            host_work(20)

    def work():
        thread = threading.Thread(target=prefetch)
        thread.start()
        thread.join()

    assert sections_of(Fit(each_step(work))) == {"section/prefetch_ms": about(20)}
    assert len([line for line in said if "'copy' is not timed" in line]) == 1


def test_an_exception_passes_through_and_the_time_counts(clock):
    def work():
        with pytest.raises(KeyError), section("lookup"):
            host_work(20)
            raise KeyError

    assert sections_of(Fit(each_step(work))) == {"section/lookup_ms": about(20)}


def test_it_does_nothing_without_a_monitor(said):
    with section("idle", clock="Device"):
        assert section("twice")(lambda x: 2 * x)(4) == 8
    assert said == []


def test_misuse_is_refused_at_once():
    with pytest.raises(ValueError, match="Did you mean 'device'"):
        section("a", clock="devise")
    with pytest.raises(TypeError, match="needs a name"):
        section(print)
    with pytest.raises(TypeError, match="generator"):
        section("a")(lambda: (yield))


def test_names_are_made_safe_and_kept_apart(clock):
    names = ["a b", "a:b", "../up", "/größe//x/", "读取", "写入", "", "x" * 500]

    def work():
        for name in names:
            with section(name):
                host_work(10)

    found = sections_of(Fit(each_step(work)))
    assert list(found.values()) == [about(10)] * len(names)
    assert all(re.fullmatch(r"section(/[\w-]+)+_ms", key, re.ASCII) and len(key) < 130 for key in found)


def test_past_64_names_new_ones_are_ignored(clock, said):
    def work():
        for number in range(70):
            with section(f"part{number}"):
                host_work(1)

    assert set(sections_of(Fit(each_step(work)))) == {f"section/part{number}_ms" for number in range(64)}
    assert len([line for line in said if "more than 64" in line]) == 1
