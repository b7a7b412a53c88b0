"""The sealed log: a Merkle tree over the heads of chains, and its signed checkpoints."""
