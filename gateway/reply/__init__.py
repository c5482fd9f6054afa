"""Ids to a reply's events."""
