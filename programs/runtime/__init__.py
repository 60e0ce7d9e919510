"""What a host does: it holds shards, runs programs, and reports back."""
