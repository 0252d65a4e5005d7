"""One live run: its tape, the steps that are read from it, and its log points.

It knows no Trainer, no GPU vendor and no particular measurement. It is handed its collectors and outputs.
"""
