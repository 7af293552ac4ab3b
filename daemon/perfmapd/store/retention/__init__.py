"""What a recording gives up to stay within its limits, and in which order."""
