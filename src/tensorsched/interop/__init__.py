"""TE definitions as functions of arrays, and as PyTorch operators."""
