"""What the driver and torch's allocator tell of the cards."""
