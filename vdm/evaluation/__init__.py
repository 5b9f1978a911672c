"""Figures for a trained model, and its samples."""
