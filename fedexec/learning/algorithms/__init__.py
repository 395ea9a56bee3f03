"""The builders, and the round that they share."""
