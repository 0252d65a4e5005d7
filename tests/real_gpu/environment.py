"""The environment as pytest found it, before conftest.py hides the machine's GPUs."""

import os

REAL_ENVIRONMENT = dict(os.environ)
