"""Schedulers, guidance and the denoising loop. It is handed a denoiser and tensors."""
