"""A head that scores positions which its loss ignores, beside the nearest heads whose scores are needed."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tests.helpers import Fit, Model, device_work, loader
from tests.judging import judge

WORDS = 50
TARGETS = torch.tensor([3, -100, -100, -100, -100] * 4)
HAS_TARGET = TARGETS != -100
TELLS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
needs_telling = pytest.mark.skipif(not TELLS, reason="this torch does not show what a node keeps")


class Masked(Model):
    """Its head takes 2 ms for each position, and the rest of it 20 ms. Weights are 9% of the head's work."""

    def __init__(self, loss_of):
        super().__init__()
        self.loss_of = loss_of
        self.head = nn.Linear(2, WORDS)
        self.head.register_forward_pre_hook(lambda _, inputs: device_work(inputs[0].numel()))

    def loss(self, batch):
        device_work(20)
        return self.loss_of(self.head, batch.repeat(5, 1) * self.layer.weight)


def fit(loss_of):
    return Fit(Masked(loss_of), loader(70))


def plain(head, hidden):
    return cross_entropy(head(hidden), TARGETS)


def as_transformers_does(head, hidden):
    scores = head(hidden.view(4, 5, 2)).double()
    return cross_entropy(scores.view(-1, WORDS), TARGETS, reduction="sum") / 4


def classes_first(head, hidden):
    return cross_entropy(head(hidden.view(4, 5, 2)).transpose(1, 2), TARGETS.view(4, 5))


@needs_telling
@pytest.mark.parametrize("loss_of", [plain, as_transformers_does, classes_first])
def test_scores_that_the_loss_ignores(clock, loss_of):
    run = fit(loss_of)
    finding = run.finding("slow_module")
    assert finding.evidence.startswith("head and its loss take at least 36.6 ms of each 60.0 ms step")
    assert "ignored 80% or more of the positions" in finding.evidence
    assert run.summary.account.share(finding.lost_s) == pytest.approx(0.8 * 36.6 / 60, abs=0.01)


@needs_telling
def test_the_backward_of_the_loss_counts_too(clock):
    def with_a_slow_loss(head, hidden):
        loss = plain(head, hidden)
        loss.grad_fn.register_hook(lambda *gradients: device_work(10))
        return loss

    assert "take at least 46.6 ms of each 70.0 ms" in fit(with_a_slow_loss).finding("slow_module").evidence


@needs_telling
@pytest.mark.parametrize(
    ("changes", "is_a_loss"),
    [({"ignored_share": 0.25}, True), ({"ignored_share": 0.2}, False), ({"head_ms": 1.2}, False)],
)
def test_it_must_be_worth_the_cure(clock, changes, is_a_loss):
    summary = fit(plain).summary
    changed = replace(summary, modules=tuple(replace(part, **changes) for part in summary.modules))
    assert ("slow_module" in [loss.code for loss in judge(changed).account.losses]) == is_a_loss


@needs_telling
def test_targets_that_are_ignored_only_at_first(clock):
    def with_a_curriculum(head, hidden):
        return cross_entropy(head(hidden), TARGETS if model.global_step < 100 else TARGETS.abs() % WORDS)

    model = Masked(with_a_curriculum)
    run = Fit(model, loader(700), log_every_n_steps=50)
    assert max(part.ignored_share for part in run.summary.modules) == 0
    assert run.codes == []


@needs_telling
@pytest.mark.parametrize(("period", "accumulation"), [(2, 1), (2, 2), (2, 3), (5, 4), (8, 8), (1, 4)])
def test_targets_that_only_some_of_the_tasks_ignore(clock, period, accumulation):
    def in_turns(head, hidden):
        is_masked = model.trainer.fit_loop.epoch_loop.batch_idx % period == 0
        return cross_entropy(head(hidden), TARGETS if is_masked else TARGETS.abs() % WORDS)

    model = Masked(in_turns)
    run = Fit(model, loader(70 * accumulation), accumulate_grad_batches=accumulation)
    assert run.summary.module_steps >= 2
    assert run.codes == (["slow_module"] if period == 1 else [])


@needs_telling
@pytest.mark.parametrize(("period", "masked", "accumulation"), [(8, 4, 4), (64, 16, 64)])
@pytest.mark.parametrize("offset", [0, 4])
def test_a_masked_task_that_has_many_batches_in_a_row(clock, period, masked, accumulation, offset):
    def in_turns(head, hidden):
        is_masked = (model.trainer.fit_loop.epoch_loop.batch_idx + offset) % period < masked
        return cross_entropy(head(hidden), TARGETS if is_masked else TARGETS.abs() % WORDS)

    model = Masked(in_turns)
    run = Fit(model, loader(max(160, 12 * accumulation)), accumulate_grad_batches=accumulation)
    assert run.summary.module_steps >= 2
    assert run.codes == []


@needs_telling
def test_few_rows_beside_many_weights_would_save_little(clock):
    model = Masked(lambda head, hidden: cross_entropy(head(hidden[:2].repeat(1, 256)), TARGETS[:2]))
    model.head = nn.Linear(512, 512)
    model.head.register_forward_pre_hook(lambda *call: device_work(40))
    run = Fit(model, loader(70))
    assert (max(part.ignored_share for part in run.summary.modules), run.codes) == (0.5, [])


def in_half_precision(head, hidden):
    return cross_entropy(head(hidden).bfloat16(), TARGETS)


def picked_out(head, hidden):
    return cross_entropy(head(hidden[HAS_TARGET]), TARGETS[HAS_TARGET])


def with_another_use(head, hidden):
    scores = head(hidden)
    return cross_entropy(scores, TARGETS) + scores.logsumexp(-1).square().mean()


def with_another_backward(head, hidden):
    scores = head(hidden)
    cross_entropy(scores, TARGETS).backward(retain_graph=True)
    return scores.square().mean()


def with_class_weights(head, hidden):
    return cross_entropy(head(hidden), TARGETS.abs() % WORDS, weight=torch.full((WORDS,), 0.1))


def without_a_reduction(head, hidden):
    return cross_entropy(head(hidden), TARGETS.abs() % WORDS, reduction="none").mean()


def with_five_targets_in_a_row(head, hidden):
    return cross_entropy(head(hidden).view(-1, WORDS // 5), TARGETS.repeat(5))


def normalized_over_the_positions(head, hidden):
    return nn.functional.nll_loss(head(hidden).log_softmax(0), TARGETS)


def with_packed_tensors(head, hidden):
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: kept.detach() * 0, lambda kept: kept + 1):
        return cross_entropy(head(hidden), TARGETS.abs() % WORDS)


@pytest.mark.parametrize(
    "loss_of",
    [
        picked_out,
        in_half_precision,
        with_another_use,
        with_another_backward,
        with_class_weights,
        without_a_reduction,
        with_five_targets_in_a_row,
        normalized_over_the_positions,
        with_packed_tensors,
    ],
)
def test_scores_that_are_needed_or_may_be(clock, loss_of):
    summary = fit(loss_of).summary
    assert summary.modules
    assert [part.ignored_share for part in summary.modules if part.ignored_share] == []
    assert "slow_module" not in [loss.code for loss in summary.account.losses]


@needs_telling
def test_padding_keeps_its_own_cure(clock):
    summary = fit(plain).summary
    own = replace(summary.rank_zero, throughput=replace(summary.rank_zero.throughput, padding_pct=75.0))
    assert [finding.code for finding in judge(replace(summary, ranks=(own,))).findings] == ["padding_heavy"]
