"""Model and adapter files: finding, fetching, reading and converting them."""
