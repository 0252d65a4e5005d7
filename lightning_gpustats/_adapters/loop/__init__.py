"""Lightning Fabric, and plain PyTorch loops. Lightning is never imported here."""
