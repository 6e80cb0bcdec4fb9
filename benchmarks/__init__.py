"""Speed and memory beside peers and plain PyTorch, as ratios measured in one run."""
