"""The last check before serving. `canary.py` is the entry point."""
