"""A store in PostgreSQL, shared by any number of machines."""
