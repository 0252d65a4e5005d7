"""Every private name of Lightning and torch that we touch."""
