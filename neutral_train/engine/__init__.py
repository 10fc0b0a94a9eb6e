"""What a Trainer delegates to: the run's state, the loop and the step. See architecture.md."""
