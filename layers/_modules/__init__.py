"""The layers: parameters, their shards and their FP8 state."""
