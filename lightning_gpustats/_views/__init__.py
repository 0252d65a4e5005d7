"""From a summary to something to read. No torch here."""
