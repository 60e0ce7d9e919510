"""Stock JAX scripts. `byways demo` runs these very files, and each can be copied alone."""
