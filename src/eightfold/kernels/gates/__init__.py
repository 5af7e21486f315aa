"""Gates that multiply a layer's output."""
