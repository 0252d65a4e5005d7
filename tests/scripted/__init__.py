"""Whole runs on the virtual clock, held to the keys, values and reports that are stored beside them.

After a change that is meant to alter them, `UPDATE_SCRIPTED=1 python -m pytest tests/scripted` stores the new
ones. Read their diff before you commit it.
"""
