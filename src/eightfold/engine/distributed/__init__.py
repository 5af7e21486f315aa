"""One engine on several ranks: starting them, checking that they agree, and stepping together."""
