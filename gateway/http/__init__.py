"""HTTP itself: reading a body, writing a response, and what guards both."""
