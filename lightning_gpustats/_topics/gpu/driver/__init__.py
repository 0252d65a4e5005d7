"""From the driver to readings: its sources, and the thread that asks them. Nothing here loads torch."""
