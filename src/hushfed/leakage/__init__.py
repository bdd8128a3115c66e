"""The audit: what a curious coordinator, or a reader of the model, can learn."""
