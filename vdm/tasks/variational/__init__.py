"""Variational Diffusion Models (Kingma, Salimans, Poole, Ho 2021): likelihood in bits/dim."""
