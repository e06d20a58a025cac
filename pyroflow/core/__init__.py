"""What every model stands on: modules and their store, rows, modes, checks and files."""
