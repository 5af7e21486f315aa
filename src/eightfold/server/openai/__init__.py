"""OpenAI's generating routes: completions, chat and Responses."""
