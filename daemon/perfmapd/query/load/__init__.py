"""Load over time: what the viewer's timeline shows, and the rollups that make it quick."""
