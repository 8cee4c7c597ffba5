"""What every op needs at run time: the library, the cards, the trace and the tuning table."""
