"""A model's parts from its config alone, for `explain`, `bench` and `tune`."""
