"""Which pages hold which tokens. `manager.py` is the entry point. Nothing here touches a tensor."""
