"""The user's own loop, with Fabric or without."""

import lightning
import torch
from torch.utils.data import DataLoader

from tests.on_off import journal
from tests.on_off.parts import Parts, has_own_loop, is_plain_torch
from tests.on_off.parts.data import (
    EPOCHS,
    BadBatch,
    has_data_loader,
    is_made_anew,
    loads_during_the_steps,
    make_loader,
)
from tests.on_off.parts.loggers import make_loggers
from tests.on_off.parts.models import Net
from tests.on_off.parts.optimizers import Stepper, make_optimizer

LOOPS = Parts()
"""Each runs one epoch over `batches`. `train` takes a batch, and returns whether to go on."""


@LOOPS.adding("for")
def for_loop(batches, train):
    for batch in batches:
        if not train(batch):
            break


@LOOPS.adding("for, with del", only_if=has_own_loop)
def for_loop_with_del(batches, train):
    for batch in batches:
        goes_on = train(batch)
        del batch
        journal.reached("del batch")
        if not goes_on:
            break


@LOOPS.adding("next, with work between", only_if=has_own_loop)
def next_with_work_between(batches, train):
    """It draws random numbers between `iter` and `next`, as a GAN does."""
    iterator = iter(batches)
    while True:
        journal.note("random states", f"noise {journal.digest(torch.randn(2))}")
        batch = next(iterator, None)
        if batch is None or not train(batch):
            break


def outlives_an_error(program):
    """A generator does not, and Fabric's loader is one."""
    return is_plain_torch(program) and has_data_loader(program)


def meets_its_bad_batch(program):
    return outlives_an_error(program) and loads_during_the_steps(program)


@LOOPS.adding("next, skipping a bad batch", only_if=meets_its_bad_batch)
def next_skipping_bad_batch(batches, train):
    iterator = iter(batches)
    while True:
        try:
            batch = next(iterator, None)
        except BadBatch:
            journal.reached("a bad batch")
            continue
        if batch is None or not train(batch):
            break


class Learner:
    """A model with its optimizer and its data."""

    def __init__(self, run, fabric, loggers):
        self.run = run
        self.fabric = fabric
        self.loggers = loggers
        self.model = run.track(Net(run), "model")
        self.optimizer = make_optimizer(run, self.model)
        if fabric:
            self.model, self.optimizer = fabric.setup(self.model, self.optimizer)
        self.stepper = Stepper(run)
        self.loader = None

    def objects(self):
        return {"model": self.model, "optimizer": self.optimizer, "loader": self.loader}

    def new_loader(self):
        loader = make_loader(self.run)
        if self.fabric and isinstance(loader, DataLoader):
            return self.fabric.setup_dataloaders(loader)
        return loader

    def fit(self, monitor):
        run = self.run
        for epoch in range(EPOCHS):
            if self.loader is None:
                self.loader = self.new_loader()
            LOOPS[run.program.loop](monitor.batches(self.loader), self.train)
            journal.reached(f"the end of epoch {epoch}")
            self.between_epochs(monitor)
            run.at("epoch end", self.objects())
            if is_made_anew(run.program):
                self.loader = None
                journal.reached("dropping the loader")

    def train(self, batch):
        run = self.run
        backward = self.fabric.backward if self.fabric else torch.Tensor.backward
        self.stepper.train(self.model, self.optimizer, run.unpack(batch), backward)
        for logger in self.loggers:
            logger.log_metrics({"loss": 1 / (run.batches + 1)}, run.batches)
            logger.save()
        run.after_batch(self.objects())
        return not run.should_stop

    def between_epochs(self, monitor):
        if "validation" in self.run.program.between_epochs:
            with monitor.phase("validation"):
                self.evaluate(monitor.batches(self.new_loader()))
        if "checkpoint" in self.run.program.between_epochs:
            save = self.fabric.save if self.fabric else lambda path, state: torch.save(state, path)
            save(f"{self.run.name}.ckpt", self.model.state_dict())

    @torch.no_grad()
    def evaluate(self, batches):
        """On two batches, so that the loader is left in the middle."""
        self.model.eval()
        for number, batch in enumerate(batches):
            self.model(self.run.unpack(batch))
            if number == 1:
                break
        self.model.train()


def train_in_loop(run, fabric=None):
    loggers = make_loggers(run)
    learner = Learner(run, fabric, loggers)
    with run.stage("the block"), run.side.watch(fabric, loggers) as monitor:
        learner.fit(monitor)
        if run.program.afterwards == "another model":
            del learner
            journal.reached("dropping the model")
            journal.collect_garbage()
            learner = Learner(run, fabric, loggers)
            learner.fit(monitor)
    run.at("run end", learner.objects())
    if run.program.afterwards == "test":
        learner.evaluate(learner.new_loader())


def train_with_fabric(run):
    train_in_loop(run, lightning.Fabric(accelerator="cuda" if run.gpu else "cpu", devices=1))
