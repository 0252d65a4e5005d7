"""Each rank's answer to `lightning-gpustats ask`."""
