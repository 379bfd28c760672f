"""Sample containers, readers, input validation and task splits."""
