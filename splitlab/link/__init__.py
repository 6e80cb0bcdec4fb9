"""Worker processes and the messages that reach them. Knows nothing of training."""
