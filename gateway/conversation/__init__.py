"""A conversation, and what the three APIs' requests for one have in common."""
