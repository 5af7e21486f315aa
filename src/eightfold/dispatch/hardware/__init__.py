"""Which GPU and which libraries this is."""
