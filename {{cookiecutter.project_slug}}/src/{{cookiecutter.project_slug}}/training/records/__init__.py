"""What a run writes: its folder, its logs and its console output."""
