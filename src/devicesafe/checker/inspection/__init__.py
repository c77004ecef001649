"""Looks into a module: its source, the state that it holds, and where each tensor came from."""
