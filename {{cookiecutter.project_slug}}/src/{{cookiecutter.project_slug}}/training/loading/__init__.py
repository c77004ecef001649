"""Which samples each step gets, and how they are loaded."""
