"""Memory that stays, or runs out."""
