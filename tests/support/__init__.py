"""What the tests share: tiny models, oracles and real ranks."""
