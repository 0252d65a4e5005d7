"""What the parts of one run share."""

import contextlib

import torch

from tests.on_off import journal
from tests.on_off.parts.batches import BATCHES
from tests.on_off.parts.endings import ERRORS, LAST_BATCH
from tests.on_off.parts.mid_run import MID_RUN
from tests.on_off.parts.options import UNCHANGED, monitor_options
from tests.on_off.sides import SIDES, Observed, no_section


class Run:
    """One thread's training. It holds none of the user's objects, so that it changes no lifetime."""

    def __init__(self, name, program, side, gpu):
        self.name = name
        self.program = program
        is_observed = side == "on" and UNCHANGED in program.options
        self.side = (Observed if is_observed else SIDES[side])(monitor_options(program))
        self.gpu = gpu
        self.section = self.side.section if "sections" in program.options else no_section
        self.generator = torch.Generator().manual_seed(1)
        """For loaders that have their own."""
        self.batches = 0
        """How many have been trained on."""
        self.should_stop = False
        self.pass_turn = lambda: None
        self.cleanup = contextlib.ExitStack()
        self._made = 0

    def __reduce__(self):
        """A copy of a model or a Trainer leaves the run behind."""
        return type(None), ()

    def track(self, value, kind):
        """Follow the lifetime of one of the user's objects. Returns it."""
        self._made += 1
        return journal.track(value, f"{kind} {self.name}{self._made}")

    def unpack(self, batch):
        """The batch's features, as the model takes them."""
        journal.reached(f"the arrival of batch {self.name}{self.batches}")
        features = BATCHES[self.program.batch].unpack(batch)
        journal.receive_from_worker(features)
        journal.note("batches", journal.describe(features))
        return self.track(features, "batch")

    def passing(self, place):
        """End the run here, if this is where and when the program ends."""
        if self.program.ending == f"error in {place}" and self.batches == LAST_BATCH:
            journal.note("progress", "the planted error")
            ERRORS[self.program.error](self.gpu)

    def after_batch(self, objects):
        """`objects` holds the user's objects by name: the model, the loader and so on."""
        self.passing("a callback")
        journal.reached(f"the end of batch {self.name}{self.batches}")
        self.should_stop = self.program.ending == "stops early" and self.batches >= LAST_BATCH
        self.batches += 1
        self.at("batch end", objects)
        self.pass_turn()

    def at(self, moment, objects):
        """Note the state of training, and do what the program does in mid-run."""
        weights = objects["model"].state_dict().values()
        with torch._C.DisableTorchFunction():  # The simulated GPU would make the host wait.
            assert all(weight.isfinite().all() for weight in weights), "NaN would hide every difference"
        journal.note("weights", f"{journal.digest(*weights)} at {moment}, after {self.batches} batches")
        journal.note_random_states()
        journal.note("random states", f"the loader's: {journal.digest(self.generator.get_state())}")
        for name in self.program.mid_run:
            MID_RUN[name](self, moment, objects)
        if moment == "run end":
            for name, value in objects.items():
                for attribute in sorted(getattr(value, "__dict__", ())):
                    journal.note("attributes", f"the {name} has {attribute}")

    @contextlib.contextmanager
    def stage(self, name):
        """Around a fit, a test or a block that the monitor watches."""
        try:
            yield
        finally:
            journal.reached(f"the end of {name} {self.name}")
            self.side.end_stage()
