"""Stock JAX scripts. `byways demo` runs these very files."""
