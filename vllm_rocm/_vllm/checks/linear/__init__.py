"""The checks of the features that are linear layers."""
