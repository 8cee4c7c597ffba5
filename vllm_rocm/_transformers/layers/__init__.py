"""The layers that `accelerate` swaps, apart from attention."""
