"""Tensor operations that know nothing of any model: attention over prefix trees, and the chunked loss."""
