"""From a request body to the token ids that the engine will compute. No I/O once a model is loaded."""
