"""Carries messages between the ranks, and merges them on rank zero."""
