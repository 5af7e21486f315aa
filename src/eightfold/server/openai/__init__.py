"""OpenAI's routes: request bodies in, responses out."""
