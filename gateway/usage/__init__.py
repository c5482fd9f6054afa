"""Tokens by key, model and day, the quotas on them, and the last hour by the minute."""
