"""The blocks that a decoder's layer is made of."""
