"""The words of a loop that the user has written, for advice."""

from dataclasses import replace

from lightning_gpustats._records.framework import Cause, Framework

PLAIN_LOOP = Framework(
    name="loop",
    monitor_name="watch",
    marks_everything=False,
    without_logger=None,
    chose_the_cpu=Cause("the watched device is 'cpu'", "Move the model and its batches to 'cuda'."),
    use_bf16='torch.autocast("cuda", torch.bfloat16)',
    use_fp16='torch.autocast("cuda") with a GradScaler',
    async_saving=None,
    save_more_often=lambda settings: (
        'Save more often, inside monitor.phase("checkpoint") so that the monitor knows of it.'
    ),
    validate_without_gradients="Run it under torch.no_grad().",
    mark_the_rest=(
        'If it is validation or saving, put it inside `with monitor.phase("validation")` or "checkpoint". '
        "Otherwise make that work cheaper or rarer"
    ),
    without_batches=(
        "Loop over monitor.batches(loader). For a transformers.Trainer write watch(trainer), and for "
        "Lightning's add the callback GPUStatsMonitor()."
    ),
)

FABRIC = replace(
    PLAIN_LOOP,
    name="fabric",
    chose_the_cpu=Cause(
        "Fabric's accelerator is 'cpu'", "Set accelerator='gpu', which says why if it cannot."
    ),
    use_bf16='precision="bf16-mixed"',
    use_fp16='precision="16-mixed"',
)

ACCELERATE = replace(
    PLAIN_LOOP,
    name="accelerate",
    chose_the_cpu=Cause(
        "the Accelerator's device is 'cpu'", "Set cpu=False, and leave ACCELERATE_USE_CPU unset."
    ),
    use_bf16='Accelerator(mixed_precision="bf16")',
    use_fp16='Accelerator(mixed_precision="fp16")',
    save_more_often=lambda settings: "Call accelerator.save_state more often.",
    own_names={"accumulate_grad_batches": "gradient_accumulation_steps"},
)

OBSERVED_LOOP = replace(
    PLAIN_LOOP,
    name="run",
    monitor_name="lightning-gpustats run",
    sees_forward=False,
    mark_the_rest="Make that work cheaper or rarer",
    without_batches="",
)
