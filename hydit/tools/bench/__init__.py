"""The parts of `hydit bench`."""
