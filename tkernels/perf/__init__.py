"""The benchmark: check each op, count or time it beside its baselines, and report."""
