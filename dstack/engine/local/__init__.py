"""Run jobs on this machine's cores."""
