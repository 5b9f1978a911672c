"""The machine: devices, hosts, signals and memory."""
