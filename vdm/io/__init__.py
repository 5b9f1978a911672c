"""Local and bucket paths, pictures, tables, logs, progress, and the writers of metrics."""
