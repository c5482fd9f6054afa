"""What cache admission gains when agents outgrow the cache, and what it costs when they do not."""
