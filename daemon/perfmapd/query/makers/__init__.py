"""Who made each change to a map, and so whose each piece of memory is."""
