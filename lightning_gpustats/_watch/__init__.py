"""The front end for Lightning Fabric and plain PyTorch loops."""
