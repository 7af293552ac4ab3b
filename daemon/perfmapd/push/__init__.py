"""Sends profiles to a fleet's backend, for `perfmapctl push`.

`windows` cuts the recording into stretches, and `reading` makes batches of each. They go into the
`outbox` in the step that moves the cursor, and leave it one by one as the backend takes them.
"""
