"""Lets a `DynamicCache` hold the decoder's caches."""
