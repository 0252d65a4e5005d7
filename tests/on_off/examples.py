"""The programs that always run. Between them they hold every part."""

from tests.on_off.program import Program

FAULTS = {
    "short functions free their locals": Program("Trainer", mid_run=("short functions",)),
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
    "a sampler's length draws random numbers": Program(sampler="random __len__"),
    "random numbers are drawn between iter and next": Program(
        sampler="shuffled", loop="next, with work between"
    ),
    "a bad batch is skipped": Program(loop="next, skipping a bad batch"),
    "step takes the model": Program(optimizer="takes the model"),
    "step looks at its closure": Program(optimizer="notes its closure"),
    "a loader is dropped": Program(loader_use=("made anew for each epoch",)),
    "a Fabric model is dropped": Program("Fabric", loader="list", afterwards="another model"),
    "fits overlap": Program("Trainer", threads="two that overlap"),
    "blocks overlap": Program(threads="two that overlap", loader="list"),
    "a peeked loader is copied": Program(
        "Trainer", loader_use=("peeked",), workers="forked", mid_run=("deepcopy", "pickle")
    ),
    "a signal handler reads the summary": Program(
        options=("log every step",),
        workers="two persistent",
        mid_run=("read the summary in a signal handler",),
    ),
    "a logger refuses our keys": Program("Trainer", logger="refuses our keys"),
    "FLOPs are counted through prod": Program("Trainer", options=("count FLOPs",), loss="prod"),
    "FLOPs are counted through cumprod": Program(options=("count FLOPs",), loader="list", loss="cumprod"),
    "FLOPs are counted through svdvals": Program(options=("count FLOPs",), loader="list", loss="svdvals"),
    "CUDA fails": Program("Trainer", device="simulated GPU", ending="error in forward", error="CUDA error"),
    "a batch is a Mapping": Program("Trainer", batch="Mapping"),
    "a batch has properties": Program(loader="list", batch="object with properties"),
    "a batch is a tensor subclass": Program(loader="list", batch="tensor subclass"),
    "a sampler's batch_size is a property": Program("Trainer", sampler="batch_size property"),
}
"""The smallest program for each way in which a monitor has changed a run."""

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
        optimizer="LBFGS",
        stepping=("step hooks",),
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
    "a compiled loop breaks": Program(
        options=("sections",),
        loader="DataLoader subclass",
        compiler="eager, with a graph break",
        stepping=("compiled",),
        ending="stops early",
    ),
    "a worker fails": Program(workers="forked", ending="error in the loader"),
}
"""The other parts, several to a program."""

SLOW = {
    "spawned workers": Program(
        "Trainer", options=("sections",), workers="spawned", in_workers=("worker_init_fn",)
    ),
    "workers from a fork server": Program(sampler="shuffled", workers="forkserver"),
}
