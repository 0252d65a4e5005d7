"""The user's values and classes stay the user's, and nothing of ours is uploaded."""

import copy
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import accelerate
import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects

from lightning_gpustats import watch
from lightning_gpustats._outputs import files
from tests.extras.hugging_face.planted import Texts, trainer_for
from tests.extras.hugging_face.test_trainer import train


def test_no_class_or_function_of_the_users_is_replaced(clock):
    class Own(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

        def evaluate(self, *args, **kwargs):
            return self

    class Looking(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            twin = copy.copy(trainer)
            seen.append((dict(vars(Own)), dict(vars(Looking)), trainer.compute_metrics))
            assert (twin.training_step.__self__, twin.evaluate()) == (twin, twin)

    seen = []
    metrics = {"dev": lambda predictions: {}}
    trainer = trainer_for(Texts(8), kind=Own, given={"callbacks": [Looking()], "compute_metrics": metrics})
    summary = train(trainer).summary
    for classes in seen:
        classes[0].pop("__slotnames__", None)  # copy.copy keeps it there.
    own = {name: value for name, value in vars(Own).items() if name != "__slotnames__"}
    assert seen == [(own, dict(vars(Looking)), metrics)] * 8
    assert summary.rank_zero.phases_ms["forward"] == pytest.approx(20)


def test_a_push_to_the_hub_takes_nothing_of_ours(clock, monkeypatch):
    def upload_folder(folder_path, ignore_patterns=None, **others):
        names = [str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*")]
        uploaded.extend(filter_repo_objects(names, ignore_patterns=ignore_patterns))
        done = Future()
        done.set_result(None)
        return done

    uploaded = []
    hub = SimpleNamespace(
        upload_folder=upload_folder, create_repo=lambda *_, **__: SimpleNamespace(repo_id="a/b")
    )
    monkeypatch.setattr(transformers.trainer, "hf_api", lambda: hub, raising=False)
    for name, function in vars(hub).items():
        monkeypatch.setattr(transformers.trainer, name, function, raising=False)
    trainer = trainer_for(Texts(8), push_to_hub=True, save_strategy="steps", save_steps=4)
    trainer.create_model_card = lambda **details: None
    summary = train(trainer).summary
    trainer.push_to_hub()
    assert "model.safetensors" in uploaded
    assert [name for name in uploaded if "gpustats" in name] == []
    assert files.read("out") == summary


def test_a_tracker_that_takes_the_whole_folder_finds_nothing_of_ours(clock):
    uploader = type("DVCLiveCallback", (transformers.TrainerCallback,), {})
    summary = train(trainer_for(Texts(8), given={"callbacks": [uploader()]})).summary
    assert list(Path("out").rglob("*gpustats*")) == []
    assert files.read("out") == summary


@pytest.mark.parametrize("helper", ["skip_first_batches", "prepare"])
def test_accelerates_helpers_take_batches_as_the_loader(said, helper):
    def weights_after(wrap):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        loader = torch.utils.data.DataLoader(torch.randn(50, 4), 4)
        if helper == "prepare":
            batches = accelerator.prepare(wrap(loader))
        else:
            batches = accelerate.skip_first_batches(wrap(accelerator.prepare(loader)), 2)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).sum())
                optimizer.step()
                optimizer.zero_grad()
        return model.weight

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3, project_dir="project")
    without = weights_after(lambda loader: loader)
    with watch(accelerator) as monitor:
        assert torch.equal(weights_after(monitor.batches), without)
    assert sum("Put it outermost" in line for line in said) == 1
    assert list(Path("project").rglob("*")) == []
