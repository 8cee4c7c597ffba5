"""Tables that are too large for a card. They stay in the host's memory or in their files, row by row."""
