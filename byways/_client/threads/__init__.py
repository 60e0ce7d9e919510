"""Puts the script's threads on one simulated clock.

They take turns: one runs until it waits, and the clock moves only once none can run. So the order
of their requests never depends on the operating system. Libraries' threads run freely beside them.

`turns` is what a thread calls, `scheduler` decides who runs and when time passes, `outsiders`
watches what it cannot see into, and `primitives` connects `threading` and `queue` to all that.
"""
