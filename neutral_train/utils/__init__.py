"""Small pieces that know nothing of training."""
