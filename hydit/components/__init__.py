"""What a loaded model keeps on the device: the text encoders, the VAE and the DiT's tensors."""
