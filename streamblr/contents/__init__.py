"""What a model holds: its store, and the parts that let rows leave it and copies of it merge."""
