"""The bridge between preftune and Python functions that were written for TRL. Each service is a module."""
