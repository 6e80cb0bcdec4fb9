"""Cut a model, and run its parts in different places."""
