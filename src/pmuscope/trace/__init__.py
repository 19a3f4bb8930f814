"""Hardware trace: capturing AUX data with an account of its losses, splitting it into blocks, decoding it."""
