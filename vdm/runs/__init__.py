"""A run's directory: naming it, finding it again, holding it, and what is kept in it."""
