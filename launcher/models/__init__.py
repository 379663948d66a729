"""Loading models, knowing where their parts sit, and running micro-batches through them."""
