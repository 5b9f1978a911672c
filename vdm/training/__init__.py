"""What every task shares: devices, the step, the optimiser, checkpoints and logs."""
