"""Lightning's Trainer, of lightning.pytorch or of pytorch_lightning."""
