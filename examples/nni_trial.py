"""An NNI trial. Give it as an experiment's trial command, or run it alone, as `.ci/tuners` does.

The script does not name the monitor: LIGHTNING_GPUSTATS=1 in the trial command adds it.
"""

import os

import lightning.pytorch as pl
import nni
from tuned_model import Regression, batches

if __name__ == "__main__":
    parameters = {"lr": 1e-2, **nni.get_next_parameter()}
    trainer = pl.Trainer(
        devices=1,
        max_epochs=3,
        log_every_n_steps=10,
        default_root_dir=os.environ.get("NNI_OUTPUT_DIR"),
        enable_progress_bar=False,
    )
    trainer.fit(Regression(parameters["lr"]), batches())
    nni.report_final_result(trainer.callback_metrics["loss"].item())
