"""`forebay check`: tests a live deployment through its URL, as agents would use it."""
