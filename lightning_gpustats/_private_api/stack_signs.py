"""The names of torch's, Lightning's and torchmetrics' functions, by which a stack shows what it is doing.

Nothing here can fail. A function that has been renamed is no longer recognised, and its time keeps its phase
and its line. A test holds these names to the installed libraries.
"""

from typing import NamedTuple

from lightning_gpustats._records import stacks
from lightning_gpustats._records.labels import CHECKPOINT, OTHER, VALIDATION

DATA_LOADER = "torch.utils.data.dataloader"
SERIALIZATION = "torch.serialization"
SHOWING_TENSORS = ("torch._tensor_str", "torch.utils.tensorboard")
MODULE_CALL = ("torch.nn.modules.module", "_call_impl")
COMPILED_CODE = ("torch._dynamo", "torch._inductor", "torch._functorch")
SANITY_CHECK = "_run_sanity_check"
EVALUATION_STEP = "_evaluation_step"
BACKWARD = "_engine_run_backward"
SUBCLASS_OPERATIONS = ("__torch_dispatch__", "__torch_function__")
MODULE_HOOKS = "torch.utils.hooks"
"""Where autograd calls a module's backward hooks from."""

COLLECTIVES_MODULE = "torch.distributed.distributed_c10d"
PICKLING = ("_object_to_tensor", "_tensor_to_object")
"""For a collective of Python objects."""
COLLECTIVES = ("all_reduce", "all_gather", "barrier", "broadcast", "gather", "reduce", "scatter")
"""None of these can pair up with another."""

UNITS_OF_WORK = (MODULE_CALL, (DATA_LOADER, "__next__"))
"""The modules and the functions that every call of a model, and every fetch of a batch, passes through."""


CUSTOM_OPERATIONS = ("torch.autograd.function", "torch._ops", "torch._library", "torch.overrides")
"""How the modules' names begin through which torch runs an operation that someone else has written."""


class Sign(NamedTuple):
    activity: str
    module: str
    """The end of its name."""
    functions: tuple[str, ...] = ()
    """None of them means any."""


ACTIVITIES = (
    Sign(stacks.METRIC, "torchmetrics.metric", ("wrapped_func", "forward")),
    Sign(stacks.SYNC_DIST, "logger_connector.result", ("update", "compute")),
    Sign(stacks.LOADER, DATA_LOADER, ("__iter__", "__next__")),
    Sign(stacks.COMPILE, "torch._dynamo.convert_frame"),
    Sign(stacks.COMPILE, "torch._inductor.compile_fx"),
    Sign(stacks.HYPERPARAMETERS, "loggers.utilities", ("_log_hyperparams",)),
    Sign(stacks.HYPERPARAMETERS, "core.saving", ("save_hparams_to_yaml",)),
    Sign(stacks.COLLECTIVE, COLLECTIVES_MODULE),
    Sign(stacks.COLLECTIVE, "torch.nn.parallel.distributed", ("_sync_buffers",)),
    Sign(stacks.COLLECTIVE, "lightning.fabric.utilities.distributed", ("_sync_ddp",)),
    Sign(stacks.COLLECTIVE, "lightning_fabric.utilities.distributed", ("_sync_ddp",)),
    Sign(
        stacks.RESTORE, "checkpoint_connector", ("_restore_modules_and_callbacks", "restore_training_state")
    ),
    Sign(stacks.SANITY_CHECK, "trainer.trainer", (SANITY_CHECK,)),
    Sign(stacks.FREES_CACHE, "torch.cuda.memory", ("empty_cache",)),
)
"""Where a stack shows several, the first here wins."""

WAIT_FOR_COLLECTIVE = "wait"
"""The method in C of what an asynchronous collective returns, and of its future."""

CALLERS_OF_SAMPLER = ("_next_index", "_reset", "__init__")
"""In the DataLoader's module."""

LOGGED_VALUE = "_ResultMetric"
"""The class of the metric in which Lightning keeps each logged number."""

PHASES_OF_ERROR = (
    (CHECKPOINT, ("save_checkpoint", "save")),
    (VALIDATION, (SANITY_CHECK,)),
    ("data", ("__next__", "__iter__")),
    ("transfer", ("move_data_to_device",)),
    ("backward", ("backward",)),
    (OTHER, ("_call_callback_hooks",)),
    ("forward", ("training_step", "validation_step", "test_step", "predict_step", "_call_impl")),
    ("optimizer", ("optimizer_step", "step")),
)
"""The functions in a traceback that tell its phase. They nest, so the first that is found wins."""

GIVEN_BATCH_INDEX = ("advance", EVALUATION_STEP, "_predict_step")
"""Lightning's functions that have a variable `batch_idx`."""
