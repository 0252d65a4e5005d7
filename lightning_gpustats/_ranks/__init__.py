"""From every rank's readings to one set of charts on rank zero."""
