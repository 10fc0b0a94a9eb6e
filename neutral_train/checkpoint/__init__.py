"""A run's checkpoints: the manager, the folder, and the rule for which one continues."""
