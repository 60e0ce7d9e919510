"""`byways hunt`: searches for faults that a script does not recover from."""
