"""The places that a run writes its log and metrics to."""
