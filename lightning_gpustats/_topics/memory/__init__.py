"""Memory that grows, who holds it, and where it ran out."""
