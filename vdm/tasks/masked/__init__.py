"""Masked-token models, as in MaskGIT and Muse."""
