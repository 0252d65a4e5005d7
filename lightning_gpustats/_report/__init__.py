"""The summary of a run, the findings drawn from it, and its text and JSON. No torch here."""
