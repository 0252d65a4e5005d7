"""Several ranks: who waits for whom, and how much communication is hidden."""

import pytest
from pytest import approx

from lightning_gpustats._traces.explain import explain
from tests.traces.writing import codes, collective, explained, healthy, job, steps_of

HEALTHY = "no bottleneck found"


def training(compute_ms=lambda rank, step: 10, load_ms=lambda rank, step: 0.1, exchange_ms=1):
    ranks = job(4)
    for step in steps_of(ranks):
        for number, rank in enumerate(ranks):
            rank.load(load_ms(number, step))
            with rank.inside("DistributedDataParallel.forward"):
                rank.kernel(compute_ms(number, step))
        collective(ranks, exchange_ms)
        for rank in ranks:
            rank.synchronize()
    return ranks


def slow_rank_two(rank, step):
    return 20 if rank == 2 else 10


def test_equal_ranks_are_healthy_whatever_their_clocks():
    trace = explained(training())
    assert (trace.verdict, trace.not_measured) == (HEALTHY, ())
    assert [rank.waited_ms for rank in trace.ranks] == [0] * 4


def test_a_slow_gpu_is_a_straggler_and_the_waits_are_not_communication():
    trace = explained(training(compute_ms=slow_rank_two))
    finding, exchange = trace.findings
    assert (finding.code, finding.rank) == ("straggler", 2)
    assert (exchange.code, exchange.lost_s) == ("communication_bound", approx(0.004))
    assert finding.lost_s == approx(0.04)
    assert "Its kernels took 40.0 ms longer" in finding.evidence
    assert [(rank.waited_ms, rank.waited_for) for rank in trace.ranks] == [
        (40, 2),
        (40, 2),
        (0, None),
        (40, 2),
    ]


def test_a_straggler_gets_the_cure_of_its_cause():
    trace = explained(training(load_ms=lambda rank, step: 15 if rank == 1 else 0.1))
    assert [(each.code, each.rank) for each in trace.findings[:2]] == [("straggler", 1), ("input_bound", 1)]
    assert trace.findings[0].advice.startswith("Set the DataLoader's num_workers")


def test_ranks_that_are_late_in_turn_have_no_straggler():
    trace = explained(training(compute_ms=lambda rank, step: 20 if rank == step else 10))
    assert trace.verdict.startswith("not enough to tell: collectives took")


def test_a_profiler_that_starts_late_on_one_rank_makes_no_straggler():
    trace = explained(training(load_ms=lambda rank, step: 60 if (rank, step) == (3, 0) else 0.1))
    assert not trace.findings
    assert trace.ranks[0].waited_for == 3
    assert "first collective" in trace.not_measured[-1]


def test_slow_links():
    (finding,) = explained(training(exchange_ms=8)).findings
    assert finding.code == "communication_bound"
    assert finding.lost_s == approx(0.032)
    assert finding.advice.startswith("Accumulate gradients")
    assert "late ranks is not counted" in finding.evidence


def test_as_slow_links_cost_nothing_behind_compute():
    ranks = job(2)
    for _ in steps_of(ranks):
        collective(ranks, 8, stream="side")
        for rank in ranks:
            rank.kernel(10)
    trace = explained(ranks)
    assert trace.verdict == HEALTHY
    assert trace.ranks[0].hidden_communication_pct == approx(100, abs=0.1)


def test_one_rank_alone_cannot_tell_a_slow_link_from_a_late_rank():
    trace = training(compute_ms=slow_rank_two)[0].explained()
    assert "may include waiting for a late rank" in trace.findings[0].evidence
    assert "1 of 4 ranks" in trace.not_measured[0]


def test_one_rank_that_waits_for_its_own_host_does_not_blame_the_links():
    ranks = training(load_ms=lambda rank, step: 50 if rank else 25)
    assert codes(ranks[0].explained().findings) == ["input_bound"]


def test_only_the_members_of_a_group_are_compared():
    ranks = job(4)
    for _ in steps_of(ranks):
        for rank in ranks:
            rank.kernel(30)
        collective(ranks[:2], 1, group="1")
        collective(ranks[2:], 6, group="2")
    trace = explained(ranks)
    assert trace.verdict == HEALTHY
    assert [rank.waited_ms for rank in trace.ranks] == [0] * 4


@pytest.mark.parametrize("fault", ["another step", "one collective more"])
def test_collectives_that_do_not_pair_up_are_not_compared(fault):
    ranks = training(compute_ms=slow_rank_two)
    if fault == "another step":
        ranks[1].events[0]["name"] = "ProfilerStep#9"
    else:
        collective(ranks[:1], 1)
    trace = explained(ranks)
    assert codes(trace.findings) == []
    assert trace.ranks[0].waited_ms is None
    assert "could not be paired" in trace.not_measured[-1]


def test_one_rank_without_kernels_keeps_the_job_from_being_called_healthy():
    ranks = [healthy(rank=number, world_size=2) for number in range(2)]
    ranks[1].events = [event for event in ranks[1].events if event["cat"] != "kernel"]
    assert explained(ranks).verdict.startswith("not enough to tell: on rank 1, the trace has launches")


def test_two_captures_of_one_rank_are_named_by_file_and_not_compared():
    paths = [training()[0].save("early.json"), training(exchange_ms=8)[0].save("late.json")]
    trace = explain([*paths, paths[0].resolve()])
    assert trace.rank_count == 2
    assert trace.findings[0].evidence.startswith("On late.json: ")
    assert "not compared" in trace.not_measured[-1]
