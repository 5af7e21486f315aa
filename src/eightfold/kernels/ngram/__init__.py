"""The search behind n-gram drafts."""
