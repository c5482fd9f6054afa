"""Cache admission: when conversations outgrow a rank's cache, they take turns in it. See docs/cache.md.

conversations.py   which prompts are turns of one conversation, and what they share
gauge.py           what the engine's replies show of its cache
deciding.py        who gets a place, and who loses one
rank.py            those three, for one rank
admission.py       all ranks, as the dispatcher sees them

Nothing here reads a clock, so `loadtest/cache/replay.py` runs the same code in simulated time.
"""
