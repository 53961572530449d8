"""The parts of `hydit verify`."""
