"""What `verify` does when a model is too large, or a layout differs."""
