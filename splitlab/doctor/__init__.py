"""diagnose: one recorder, one small rule a family of faults, and the report."""
