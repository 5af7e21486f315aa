"""The sum over each token's experts, and the norms that follow it."""
