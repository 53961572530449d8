"""Ways to run the stages of a DiT."""
