"""Tokens and FLOPs."""

from lightning_gpustats._probes.probe import Context, Probe


def probes(context: Context) -> list[Probe]:
    return []
