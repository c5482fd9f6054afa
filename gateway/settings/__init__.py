"""Every flag and config key, and how their values are found."""
