"""What the controller owns: the pool, the values, the HBM ledger and the order of work."""
