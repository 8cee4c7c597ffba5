"""The checks of the features that are layers of Flash-Next."""
