"""The scheduler's end of the bridge: a bounded queue in front of one engine."""
