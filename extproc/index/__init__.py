"""Which endpoint holds which prefix: event decoding, block keys, residency tables and routing history. No I/O."""
