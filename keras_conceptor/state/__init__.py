"""What is stored about finished tasks, and its format in files."""
