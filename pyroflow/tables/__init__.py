"""Tables as users have them, read into numbers and written back by one schema."""
