"""The lines of code that the training thread spends its time at, and the metrics among them."""
