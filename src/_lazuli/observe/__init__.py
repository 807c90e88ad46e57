"""Reports on what was compiled and why."""
