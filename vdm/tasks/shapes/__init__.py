"""3D shapes, in two stages: which voxels are occupied, and then their features."""
