"""A flow with its code: `Flow`, the `Context` that nodes are given, and the executor that runs them."""
