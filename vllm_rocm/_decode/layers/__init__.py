"""The ways in which a layer joins its mixer and its MLP to the residual stream.

Each kind is called with the stream, the operands of its cache, the batch, its own input if the batch has one for it,
and the `first_norm` of the layer after it.
"""
