"""A function that compiles again and again, and its cure."""

import time

import torch

from tests.helpers import Fit, Model, loader

HEALTHY = "no bottleneck found"


def fit_compiled(argument, batches=120, **options):
    """`argument` gives the second input of a compiled function, from the step."""

    def slow_compiler(graph, inputs):
        time.sleep(0.05)
        return graph.forward

    def blend(loss, weight):
        return (loss * weight).mean()

    torch._dynamo.reset()
    compiled = torch.compile(blend, backend=slow_compiler, dynamic=False)

    class Blending(Model):
        def loss(self, batch):
            return compiled(super().loss(batch), argument(self.global_step))

    return Fit(Blending(**options), loader(batches))


def test_a_function_that_recompiles_to_the_limit(clock):
    finding = fit_compiled(lambda step: 0.9 - step // 10 / 100, forward=100).finding("recompiling")
    assert "compiled blend again 7 times, then met its limit" in finding.evidence
    assert (finding.step, finding.where[0].function) == (10, "blend")
    assert "0.8" not in finding.evidence
    if torch.__version__ >= "2.7":
        assert "weight changed" in finding.evidence
        assert "as a tensor" in finding.advice


def test_the_cure_and_a_short_last_batch_are_no_recompiling(clock):
    run = fit_compiled(lambda step: torch.full((1 + (step == 119),), 0.9 - step / 1000), forward=100)
    assert run.summary.verdict == HEALTHY
    assert sum(point.events.get("recompile", 0) for point in run.summary.timeline) == 1
