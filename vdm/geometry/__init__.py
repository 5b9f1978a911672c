"""Meshes, voxels and pictures of them, in NumPy. Y is up, and a shape fits the cube of ±½."""
