"""Results in the formats of PEFT, loralib and transformers. Each is read back and compared before it counts."""
