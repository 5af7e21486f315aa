"""Trials: each kernel runs beside its reference in a child process, and its verdict is cached."""
