"""What a gateway's workers share, and what outlives a restart: SQLite files in one folder."""
