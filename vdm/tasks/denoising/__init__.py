"""Diffusion and flow models of images or of their latents, for the sake of their samples."""
