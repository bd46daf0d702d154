"""Workers that starve, grow, stall or die."""
