"""What `check` and `generate --verify` compare and report."""
