"""What a new worker can load: the check before it starts, and shipping the code that it lacks."""
