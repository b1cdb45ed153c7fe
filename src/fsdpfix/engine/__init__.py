"""What both engines do within one process."""
