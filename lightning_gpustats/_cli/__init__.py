"""The ``lightning-gpustats`` command."""
