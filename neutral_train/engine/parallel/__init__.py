"""What the step, the loop and the checkpointer add when there are several ranks."""
