"""Which tensors are alive, who holds them, and when they peaked."""
