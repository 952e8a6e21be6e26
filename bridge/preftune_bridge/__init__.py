"""The bridge between preftune and Python that was written for TRL or OpenEnv. service.py has its protocol."""
