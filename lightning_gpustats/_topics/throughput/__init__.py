"""What a run gets done: tokens, FLOPs, their share of the card's peak, and the time left."""
