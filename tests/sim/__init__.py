"""Stand-ins for a machine with GPUs. Nothing here ships in the wheel."""
