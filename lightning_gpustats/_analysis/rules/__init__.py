"""Rules: pure functions from a summary to a diagnosis or None, each with its thresholds beside it."""
