"""BlockWeight, and the two-level types that it holds. docs/block_formats.md describes them."""
