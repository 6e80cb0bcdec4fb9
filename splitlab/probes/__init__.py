"""Instruments to point at a running model: its gradients, its memory, and whether its backward is right."""
