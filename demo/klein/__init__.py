"""The training of the miniature FLUX.2 klein, and what is measured with it."""
