"""From marks to seconds."""
