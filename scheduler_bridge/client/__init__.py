"""The gateway's end of the bridge."""
