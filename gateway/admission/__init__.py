"""What a request must pass before it crosses the bridge."""
