"""From the driver to readings: the metric table, its sources and the sampler. No torch here."""
