"""What stands in for the old data, and how a later task rehearses it through the whole model."""
