"""Reading checkpoints. Every quantized format comes out as codes, e4m3 or 4-bit, and a float32 scale grid."""
