"""Tools that know nothing of GPUs or training."""
