"""Built-in tasks, run from a config file. Their interface is the command line."""
