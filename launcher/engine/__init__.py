"""DeepSpeed, the loop, its hooks and checkpoints. Nothing else imports DeepSpeed."""
