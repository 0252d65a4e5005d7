"""Every module that torch's own tests know, on the inputs that they give it."""

import pytest
import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_map_only

from tests.zoo.compare import assert_unchanged

MOST_SAMPLES = 3


class Scaled(torch.nn.Module):
    """Gives a module without weights something to train."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, *arguments, **keywords):
        output = self.inner(*arguments, **keywords)
        return tree_map_only(torch.Tensor, lambda each: each * self.scale, output)


@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_a_module_trains_the_same(info):
    samples = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=False, training=True)
    for sample in samples[:MOST_SAMPLES]:
        given = sample.constructor_input
        summary = assert_unchanged(
            lambda given=given: Scaled(info.module_cls(*given.args, **given.kwargs)).double(),
            sample.forward_input.args,
            sample.forward_input.kwargs,
        )
        assert summary.module_steps
