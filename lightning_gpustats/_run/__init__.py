"""One live run and the resources that it owns."""
