"""GPUStatsMonitor through LightningCLI.

python examples/cli.py fit --config examples/config.yaml
python examples/cli.py fit --trainer.max_epochs=3 --trainer.callbacks+=GPUStatsMonitor
"""

from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, DemoModel

# With this import, the command line may give the class by its short name.
from lightning_gpustats import GPUStatsMonitor  # noqa: F401

if __name__ == "__main__":
    LightningCLI(DemoModel, BoringDataModule)
