"""The programs that always run. Between them they hold every part.

Each costs about a second, so add a new part to one of the mixtures before you add a program.
"""

from tests.on_off.parts.options import UNCHANGED
from tests.on_off.program import Program

FAULTS = {
    "short functions free their locals": Program(loader="list", mid_run=("short functions",)),
    "a worker collects garbage after a fit": Program(
        "Trainer",
        device="simulated GPU",
        workers="forked",
        in_workers=("collect garbage",),
        afterwards="test",
    ),
    "a worker collects garbage after a block": Program(
        device="simulated GPU", workers="forked", in_workers=("collect garbage",), afterwards="test"
    ),
    "a sampler's length draws random numbers": Program(sampler="random __len__", batch="Mapping"),
    "random numbers are drawn between iter and next": Program(
        sampler="shuffled", batch="object with properties", loop="next, with work between"
    ),
    "a bad batch is skipped": Program(loop="next, skipping a bad batch", optimizer="notes its closure"),
    "an unchanged loop is observed": Program(
        device="simulated GPU",
        options=(UNCHANGED,),
        workers="forked",
        sampler="shuffled",
        loop="for, with del",
        mid_run=("deepcopy", "pickle"),
        between_epochs=("validation", "checkpoint"),
    ),
    "another thread is busy": Program(mid_run=("keep another thread busy",)),
    "step takes the model": Program(optimizer="takes the model"),
    "loaders and a Fabric model are dropped": Program(
        "Fabric", loader_use=("made anew for each epoch",), afterwards="another model"
    ),
    "fits overlap": Program("Trainer", threads="two that overlap"),
    "blocks overlap": Program(threads="two that overlap"),
    "a peeked loader is copied": Program(
        "Trainer", loader_use=("peeked",), workers="forked", mid_run=("deepcopy", "pickle")
    ),
    "a signal handler reads the summary": Program(
        options=("log every step",),
        workers="two persistent",
        mid_run=("read the summary in a signal handler",),
    ),
    "a logger refuses our keys": Program("Trainer", logger="refuses our keys"),
    "FLOPs are counted through prod": Program(
        "Trainer", options=("count FLOPs",), sampler="batch_size property", loss="prod"
    ),
    "FLOPs are counted through svdvals": Program(
        options=("count FLOPs",), loader="list", batch="tensor subclass", loss="svdvals"
    ),
    "a module calls itself": Program("Trainer", loss="a module that calls itself 200 deep"),
    "it does so while another thread's modules are timed": Program(
        threads="two that overlap", loss="a module that calls itself 200 deep"
    ),
    "CUDA fails": Program("Trainer", device="simulated GPU", ending="error in forward", error="CUDA error"),
}
"""A small program for each way in which the monitor has changed a run."""

MIXTURES = {
    "a language model with every stage": Program(
        "Trainer",
        device="simulated GPU",
        options=("chart everything", "sections"),
        sampler="own generator",
        workers="two persistent",
        in_workers=("worker_init_fn",),
        batch="dict of tokens",
        loss="attention",
        optimizer="Adam",
        accumulation="2 batches",
        logger="CSV",
        mid_run=("read the summary", "collect garbage"),
        between_epochs=("validation", "checkpoint"),
        afterwards="test",
    ),
    "manual LBFGS is interrupted": Program(
        "manual Trainer",
        loader="iterable",
        batch="tuple",
        loss="cumprod",
        optimizer="LBFGS",
        stepping=("step hooks", "bare backward"),
        mid_run=("save the weights",),
        ending="error in backward",
        error="KeyboardInterrupt",
    ),
    "a compiled model stops early": Program(
        "pytorch_lightning Trainer",
        options=("no stacks", "sections"),
        loader="iterable with a length",
        batch="dataclass",
        compiler="aot_eager",
        logger="none",
        ending="stops early",
    ),
    "a leaking loop has a teacher": Program(
        batch="object with properties",
        loss="a copied teacher on the fused path",
        mid_run=(
            "short functions",
            "leak memory",
            "save and restore the switch interval",
            "hold the GIL in a long call",
        ),
    ),
    "a Trainer is terminated": Program(
        "Trainer", options=("no report",), loader="generator", ending="error in forward", error="SIGTERM"
    ),
    "Fabric runs out of memory": Program(
        "Fabric",
        device="simulated GPU",
        options=("nvidia-smi",),
        loader="DataLoader subclass",
        loop="for, with del",
        compiler="eager",
        between_epochs=("validation", "checkpoint"),
        ending="error in forward",
        error="out of memory",
    ),
    "a scaled loop exits": Program(
        loader="generator",
        loss="gradient penalty",
        stepping=("GradScaler",),
        accumulation="3 batches",
        mid_run=("change global settings",),
        ending="error in a callback",
        error="sys.exit",
    ),
    "a compiled loop loses its worker": Program(
        options=("sections",),
        workers="forked",
        compiler="eager, with a graph break",
        mid_run=("switch gradients off", "save the weights"),
        ending="error in the loader",
    ),
}
"""The other parts, several to a program."""

SLOW = {
    "a callback exports": Program(
        "Trainer",
        loss="a TorchScript part",
        mid_run=("export with a dynamic size", "call modules on another thread"),
    ),
    "a loss ignores targets": Program(
        "Trainer", device="simulated GPU", loss="cross-entropy that ignores targets"
    ),
    "a Trainer is timed in the middle of a step": Program(
        "Trainer",
        device="simulated GPU",
        options=("time modules at once",),
        loss="cross-entropy that ignores targets",
        accumulation="2 batches",
    ),
    "a loop is timed in the middle of a step": Program(
        options=("time modules at once",), loss="attention", accumulation="2 batches"
    ),
    "a loop sums its losses": Program(
        workers="forked",
        stepping=("summed losses",),
        accumulation="2 batches",
        between_epochs=("validation",),
    ),
    "hooks pack what a loss keeps": Program(loss="the same under hooks for saved tensors"),
    "modules run under transforms": Program(loss="transformed and traced modules"),
    "steps are traced": Program("Trainer", options=("trace two steps",), workers="forked", compiler="eager"),
    "a trace repeats no warning": Program(
        "pytorch_lightning Trainer",
        threads="two that overlap",
        options=("no stacks", "trace two steps"),
        compiler="eager, with a graph break",
        between_epochs=("checkpoint",),
        afterwards="test",
    ),
    "spawned workers": Program(
        "Trainer", options=("sections",), workers="spawned", in_workers=("worker_init_fn",)
    ),
    "workers from a fork server": Program(sampler="shuffled", workers="forkserver"),
    "a compiled optimizer": Program(optimizer="Adam", stepping=("step hooks", "compiled")),
}
