"""From checked ids to a written reply."""
