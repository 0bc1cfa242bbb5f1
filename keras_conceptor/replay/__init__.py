"""What stands in for the old data, and the terms of the objective that use it."""
