"""What the warmup schedulers of `nt.lr_scheduler` are built from."""
