"""How each family of models writes tool calls: one file for each."""
