"""All that knows Lightning, in either namespace."""
