"""A model and data with planted times, for transformers and Accelerate."""

import torch
import transformers

from tests.helpers import SlowBackward, device_work, host_work

WIDTH = 8
REAL_TOKENS = 6


class Texts(torch.utils.data.Dataset):
    """A batch of 4 takes `ms` to load."""

    def __init__(self, batches, ms=0):
        self.batches, self.ms = batches, ms

    def __len__(self):
        return 4 * self.batches

    def __getitem__(self, row):
        host_work(self.ms / 4)  # loading
        ids = torch.arange(WIDTH)
        return {"input_ids": ids, "attention_mask": (ids < REAL_TOKENS).long(), "labels": ids}


class Net(torch.nn.Module):
    """Forward takes 20 ms and backward 40. `before(input_ids)` runs first."""

    def __init__(self, before=lambda input_ids: None):
        super().__init__()
        self.before = before
        self.tokens = torch.nn.Embedding(WIDTH, 2)

    def forward(self, input_ids, attention_mask, labels):
        self.before(input_ids)
        device_work(20)
        logits = self.tokens(input_ids)
        loss = SlowBackward.apply(logits.square().mean(), 40)
        return {"loss": loss, "logits": logits}


class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        device_work(10)


def trainer_for(data, model=None, kind=transformers.Trainer, *, given=None, **arguments):
    model = model or Net()
    defaults = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "num_train_epochs": 1}
    defaults |= {"use_cpu": True, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    given = {"optimizers": (SlowSGD(model.parameters(), lr=0.01), None), **(given or {})}
    return kind(
        model, transformers.TrainingArguments("out", **defaults | arguments), train_dataset=data, **given
    )
