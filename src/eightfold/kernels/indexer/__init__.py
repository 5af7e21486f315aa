"""The indexer of sparse attention, which chooses the tokens that each query attends to."""
