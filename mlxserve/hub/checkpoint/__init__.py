"""What a checkpoint's files say: its task, its size, its drafter, and whether it can load."""
