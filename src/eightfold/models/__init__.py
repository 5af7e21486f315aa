"""Model families. All of them run on one decoder; a family is the few settings in which it differs."""
