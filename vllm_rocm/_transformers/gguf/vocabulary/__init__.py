"""What a file says of its tokens: how a text is cut into them, and which of them start and end it."""
