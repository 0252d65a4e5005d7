"""Who waits for whom in a job of several ranks."""
