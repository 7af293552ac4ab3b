"""The cases. Each is a function that takes the number of runs, and prints its figures."""
