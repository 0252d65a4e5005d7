"""Trains torchvision's ResNet-18 through LightningCLI, with pinned workers. It needs torchvision.

python examples/resnet.py fit --config examples/resnet.yaml
python examples/resnet.py fit --config examples/resnet.yaml --data.folder=photos

Without a folder of your own, with one subfolder for each class, the images are noise.
"""

from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms


class Images(pl.LightningDataModule):
    def __init__(self, folder: Path | None = None, batch_size: int = 32, num_workers: int = 2) -> None:
        super().__init__()
        augment = transforms.Compose([transforms.RandomResizedCrop(112), transforms.ToTensor()])
        if folder:
            self.images = datasets.ImageFolder(folder, augment)
        else:
            self.images = datasets.FakeData(50_000, (3, 128, 128), transform=augment)
        self.batch_size = batch_size
        self.num_workers = num_workers

    def train_dataloader(self) -> DataLoader:
        return DataLoader(
            self.images, self.batch_size, shuffle=True, num_workers=self.num_workers, pin_memory=True
        )


class Classifier(pl.LightningModule):
    def __init__(self, learning_rate: float = 0.1) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.net = models.resnet18()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate, momentum=0.9)


if __name__ == "__main__":
    LightningCLI(Classifier, Images)
