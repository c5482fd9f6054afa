"""The requests that are running now, in all workers, and the means to stop them."""
