"""Locust scripts. docs/load-testing.md says how to run them."""
