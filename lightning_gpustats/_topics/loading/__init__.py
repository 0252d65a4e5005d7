"""The DataLoaders, their workers, and the wait for their batches."""
