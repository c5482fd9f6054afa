"""What an agent's next turn costs on the way to a real engine, embedded and attached."""
