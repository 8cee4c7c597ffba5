"""What every op is built from: its definition, its dispatch and its checks."""
