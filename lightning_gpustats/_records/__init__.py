"""All that is stored: the report, the options, and how those are written, read and migrated.

Each topic has one file here with its evidence. Files of earlier releases must open, so a new field needs a
default. None means "not known". Nothing here loads torch.
"""
