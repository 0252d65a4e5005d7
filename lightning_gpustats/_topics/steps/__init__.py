"""Where a step's time goes, and how steps change over the run."""
