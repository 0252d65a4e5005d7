"""What a run can run out of, and a loss that is no longer a number."""
