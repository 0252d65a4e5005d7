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
    mark_the_rest="put validation and saving inside monitor.phase(...)",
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
