"""Masked diffusion of text."""
