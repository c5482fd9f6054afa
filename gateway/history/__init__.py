"""What each conversation last sent, so that a turn resumes instead of starting over."""
