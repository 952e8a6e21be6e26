"""What tools/scale and tools/report are made of. It runs on login nodes, so it needs only Python 3.9 itself."""
