"""From options to a loaded, checked model. `start.py` has the order."""
