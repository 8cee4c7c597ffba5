"""The tables that stay on the host. transformers would join their shards, so it neither loads nor saves them."""
