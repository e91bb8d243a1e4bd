"""What a model is: its modules, its tasks, and the folder that stores it."""
