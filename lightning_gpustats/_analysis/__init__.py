"""From a summary to findings. Pure, and no torch here."""
