"""The methods about address spaces and memory."""
