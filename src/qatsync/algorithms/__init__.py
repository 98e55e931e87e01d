"""Setting a prepared model's state from data, and losses that help it train."""
