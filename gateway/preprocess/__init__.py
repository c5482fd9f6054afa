"""The steps from a conversation request's body to its ids. `api/pipeline.py` runs them in order."""
