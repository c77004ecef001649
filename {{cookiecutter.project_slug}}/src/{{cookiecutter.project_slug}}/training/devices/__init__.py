"""Where a run executes: its processes, their group, and the strategies."""
