"""Which endpoint should take a request: eligibility, the ledger of work in flight, and the cost. No I/O."""
