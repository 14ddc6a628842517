"""A layer's FLOPs, bytes and attention calls, counted from its trace with no device."""
