"""Two trials of population-based training on Ray Tune, with each run's lineage printed at the end.

Run it through `.ci/tuners`, which installs Ray and keeps it to loopback.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
from lightning.pytorch.loggers import CSVLogger
from tuned_model import Regression, batches

from lightning_gpustats import GPUStatsMonitor

EPOCHS = 6


def keep_ray_local(home: str) -> None:
    """Ray probes cloud metadata addresses unless a file in the home folder says that the cluster is local."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


class ReportToTune(pl.Callback):
    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        from ray import tune

        with tempfile.TemporaryDirectory() as folder:
            trainer.save_checkpoint(Path(folder, "last.ckpt"))
            metrics = {"loss": trainer.callback_metrics["loss"].item(), "epoch": trainer.current_epoch + 1}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def train(config: dict[str, float], log_dir: str) -> None:
    from ray import tune

    trainer = pl.Trainer(
        devices=1,
        max_epochs=EPOCHS,
        log_every_n_steps=10,
        logger=CSVLogger(log_dir, name=tune.get_context().get_trial_id()),
        callbacks=[GPUStatsMonitor(), ReportToTune()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            trainer.fit(Regression(config["lr"]), batches(), ckpt_path=Path(folder, "last.ckpt"))
    else:
        trainer.fit(Regression(config["lr"]), batches())


def main(log_dir: Path) -> None:
    import ray
    import torch
    from ray import tune
    from ray.tune.schedulers import PopulationBasedTraining

    ray.init(num_cpus=2, include_dashboard=False, runtime_env={"env_vars": {"PYTHONPATH": sys.path[0]}})
    scheduler = PopulationBasedTraining(
        time_attr="epoch",
        perturbation_interval=2,
        quantile_fraction=0.5,
        hyperparam_mutations={"lr": tune.loguniform(1e-3, 3e-2)},
        synch=True,  # Both trials pause at each perturbation, and the worse one clones the better.
    )
    resources = {"cpu": 1, "gpu": 0.5 if torch.cuda.is_available() else 0}
    tune.Tuner(
        tune.with_resources(tune.with_parameters(train, log_dir=str(log_dir)), resources),
        param_space={"lr": tune.grid_search([1e-5, 1e-2])},
        tune_config=tune.TuneConfig(metric="loss", mode="min", scheduler=scheduler),
        run_config=tune.RunConfig(name="pbt", storage_path=str(log_dir / "ray"), verbose=0),
    ).fit()
    ray.shutdown()
    for path in sorted(log_dir.glob("*/version_*/gpustats.json")):
        run = json.loads(path.read_text())
        print(f"{path.parent.relative_to(log_dir)}: {run['status']}, {run['steps']} steps; {run['lineage']}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as private_home:
        keep_ray_local(private_home)
        main(Path(sys.argv[1] if sys.argv[1:] else "lightning_logs/pbt").absolute())
