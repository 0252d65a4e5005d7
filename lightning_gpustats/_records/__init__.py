"""What the parts hand each other. No torch here."""
