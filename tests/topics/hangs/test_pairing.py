"""Who is named where the ranks' collectives do not pair up. These ranks stand as they would under NCCL."""

from itertools import accumulate

from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.hangs import Hang, StuckRanks
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics.hangs import grouping, table
from lightning_gpustats._topics.hangs.standstill import Past, Standstill
from tests.judging import judge

USUAL = [2] * 10
"""Collectives in each batch."""
AT_THE_NEXT_READ = {"label": "other/Bar", "place": Place("train.py", 90, "on_train_batch_end")}
IN_FORWARD = {"label": "forward", "place": Place("train.py", 88, "training_step")}


def rank(by_batch, in_open_batch, *, label, place, operations=None):
    after = tuple(accumulate(by_batch))
    past = Past(len(by_batch), len(by_batch), label != "forward", after, operations)
    return Standstill(61, 60, label, place=place, collectives=after[-1] + in_open_batch, past=past)


def finding_for(ranks):
    (finding,) = judge(Summary(1, "fit", "running", 5, 70.0, {}, hang=grouping.as_hang(ranks))).findings
    return finding


def test_a_thousand_ranks_that_wait_for_a_late_one_take_two_lines():
    ranks = dict.fromkeys(range(1024), rank(USUAL, 2, **AT_THE_NEXT_READ))
    ranks[5] = rank(USUAL, 0, **IN_FORWARD)
    assert grouping.is_hung(ranks, someone_moves=False, in_lockstep=True)
    hang = grouping.as_hang(ranks)
    first, second = table.as_lines(hang)
    assert (hang.odd_rank, first.split()[:3]) == (5, ["rank", "5", "forward"])
    assert "ranks 0-4, 6-1023" in second
    assert "waiting for other ranks" in second
    ranks[5] = Standstill(61, 600, "forward", activity="compile")
    assert not grouping.is_hung(ranks, someone_moves=False, in_lockstep=True)


def test_the_rank_that_made_an_extra_collective_is_named_though_it_is_ahead():
    finding = finding_for({0: rank(USUAL, 3, **AT_THE_NEXT_READ), 1: rank(USUAL, 2, **AT_THE_NEXT_READ)})
    assert finding.rank == 0
    assert "Rank 0 started more collectives" in finding.evidence
    assert "Collectives started: 23 on rank 0; 22 on rank 1." in finding.evidence


def test_a_collective_that_was_skipped_some_batches_ago():
    ranks = dict.fromkeys(range(4), rank(USUAL, 2, **AT_THE_NEXT_READ))
    ranks[2] = rank([*USUAL[:8], 1, 2], 2, **AT_THE_NEXT_READ)
    finding = finding_for(ranks)
    assert finding.rank == 2
    assert "started fewer collectives than the others, and than usual, in its batch 8" in finding.evidence


def test_without_a_usual_count_neither_of_two_ranks_is_named():
    finding = finding_for({0: rank([2], 3, **AT_THE_NEXT_READ), 1: rank([2], 2, **AT_THE_NEXT_READ)})
    assert finding.rank is None
    assert "nothing shows which rank is at fault" in finding.evidence
    assert "5 on rank 0; 4 on rank 1" in finding.evidence


def test_the_operation_that_does_not_match_is_named():
    same = {"20": "all_reduce of 3"}
    ranks = {
        0: rank(USUAL, 3, **AT_THE_NEXT_READ, operations=same | {"21": "broadcast of 1"}),
        1: rank(USUAL, 2, **AT_THE_NEXT_READ, operations=same | {"21": "all_reduce of 3"}),
    }
    assert "is broadcast of 1 on rank 0, but all_reduce of 3 on rank 1." in finding_for(ranks).evidence


def test_ranks_that_wait_in_different_collectives_are_not_sent_to_the_network():
    groups = tuple(
        StuckRanks(str(number), 1, "validation", grouping.WAITING, collectives=20 + number)
        for number in (0, 1)
    )
    (finding,) = judge(Summary(1, "fit", "running", 5, 70.0, {}, hang=Hang(61.0, 5, groups))).findings
    assert finding.advice.startswith("Make the same collectives")
