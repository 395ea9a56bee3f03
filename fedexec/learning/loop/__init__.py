"""`train`, and what it keeps: history, checkpoints and progress."""
