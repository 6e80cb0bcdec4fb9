"""Several losses on one model: each task's gradient norm, and GradNorm."""
