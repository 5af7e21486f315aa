"""Reading checkpoints. Every FP8 format comes out in one form: e4m3 [N, K] and a float32 scale grid."""
