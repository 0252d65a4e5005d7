"""A run that has stopped moving: who is stuck, and where."""
