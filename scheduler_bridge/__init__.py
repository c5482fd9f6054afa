"""The link between gateways and schedulers, and the engines that a scheduler runs."""
