"""What the names in a trace mean: those of kernels, runtime calls, annotations and Python frames."""

import functools
import re
import sys

from lightning_gpustats._records.labels import PHASES
from lightning_gpustats._util.frames import FRAMEWORKS, Line

_remembered = functools.lru_cache(maxsize=4096)

STEP = "ProfilerStep#"
OWN_PHASE = "gpustats/"
LIGHTNING_HOOK = "[pl][profile]"
OPTIMIZER_STEP = "Optimizer.step#"
DDP = "DistributedDataParallel."
_LIGHTNING_MODULE = "[pl][module]"
_TORCH_LOADER = "enumerate(DataLoader)"
_TORCH_MODULE = "nn.Module: "
ANNOTATIONS = (STEP, OWN_PHASE, "[pl]", "Optimizer.", _TORCH_LOADER, DDP)
"""How their names begin. Traces of 2021 list annotations among the operators."""

_LIGHTNING_PHASES = {
    "train_dataloader_next": "data",
    "val_next": "data",
    "test_next": "data",
    "predict_next": "data",
    "batch_to_device": "transfer",
    "training_step": "forward",
    "validation_step": "forward",
    "test_step": "forward",
    "predict_step": "forward",
    "backward": "backward",
    "optimizer_step": "optimizer",
}
_COLLECTIVE = re.compile("nccl|rccl|msccl")
_SETUP_CALL = re.compile("Malloc|Free|HostAlloc|MemAlloc|MemCreate|MemMap|ModuleLoad|LibraryLoad|Instantiate")
_COMPILING = re.compile(r"dynamo_timed|^_compile\.|^compile_fx|^entire_frame_compile")
_FRAME = re.compile(r"(.+?)\((\d{1,9})\): (.+)")
_INSTALL_FOLDER = re.compile(r".*/(?:site-packages|dist-packages|lib/python[\d.]+)/")
_PLUMBING = frozenset((*FRAMEWORKS, "lightning_gpustats", *sys.stdlib_module_names))


@_remembered
def is_collective(kernel: str) -> bool:
    return bool(_COLLECTIVE.search(kernel))


def is_copy_kernel(kernel: str) -> bool:
    """Tells whether a kernel is a copy. ROCm makes some copies with a kernel."""
    return "rocclr_copy" in kernel


def is_to_gpu(copy: str) -> bool:
    return "HtoD" in copy or "HostToDevice" in copy


def is_to_host(copy: str) -> bool:
    return "DtoH" in copy or "DeviceToHost" in copy


def is_pageable(copy: str) -> bool:
    return "Pageable" in copy


def only_waits(call: str) -> bool:
    return "Synchronize" in call


def is_sync(call: str) -> bool:
    """Tells whether the call always waits for the GPU. An asynchronous copy of pageable memory waits too."""
    return only_waits(call) or ("Memcpy" in call and "Async" not in call)


def is_kernel_launch(call: str) -> bool:
    return "Launch" in call and "Kernel" in call


def is_graph_launch(call: str) -> bool:
    return "GraphLaunch" in call


@_remembered
def is_setup(call: str) -> bool:
    return bool(_SETUP_CALL.search(call))


@_remembered
def is_compiling(name: str) -> bool:
    return bool(_COMPILING.search(name))


def is_loader(annotation: str) -> bool:
    return annotation.startswith(_TORCH_LOADER) or phase_of(annotation) == "data"


def has_no_workers(loader_annotation: str) -> bool:
    return "_SingleProcess" in loader_annotation


def has_workers(loader_annotation: str) -> bool:
    return "_MultiProcessing" in loader_annotation


@_remembered
def phase_of(annotation: str) -> str | None:
    """Returns the phase that one of our annotations, or one of Lightning's, stands for."""
    if annotation.startswith(OWN_PHASE):
        phase = annotation.split("/")[1]
        return phase if phase in PHASES else None
    if annotation.startswith(LIGHTNING_HOOK):
        return _LIGHTNING_PHASES.get(annotation.rpartition(".")[2])
    return None


@_remembered
def module_of(name: str) -> str | None:
    """Returns a name that repeated blocks share: a class for torch's frames, a path for Lightning's."""
    if name.startswith(_TORCH_MODULE):
        return re.sub(r"_\d+$", "", name.removeprefix(_TORCH_MODULE))
    if name.startswith(_LIGHTNING_MODULE):
        kind, _, path = name.removeprefix(_LIGHTNING_MODULE).partition(": ")
        shared_path = ".".join("*" if part.isdigit() else part for part in path.split("."))
        return f"{shared_path} ({kind.rpartition('.')[2]})"
    return None


@_remembered
def line_of(frame: str) -> Line | None:
    """Reads a frame such as "train.py(12): step". None for one of torch, Lightning or Python itself."""
    match = _FRAME.fullmatch(frame[:1000])
    if not match or frame.startswith("<frozen"):
        return None
    file = match[1].replace("\\", "/")
    if folder := _INSTALL_FOLDER.match(file):
        file = file[folder.end() :]
    package = file.partition("/")[0].removesuffix(".py")
    if package in _PLUMBING:
        return None
    return file, int(match[2]), match[3]


@functools.lru_cache(maxsize=256)
def line_of_stack(call_stack: str) -> Line | None:
    """Returns the user's line in a stack.

    Traces of 2021 give each operator its stack as one text, innermost frame first.
    """
    return next(filter(None, map(line_of, call_stack.split(";"))), None)
