"""From files to micro-batches: readers, formats, the token cache, steps and packing."""
