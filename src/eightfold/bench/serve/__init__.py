"""`eightfold bench serve`: a load generator for any OpenAI-style server."""
