# 256 chips with the same links, in two and in three dimensions.
bytes_per_chip: 256MiB
tori:
  - {tpu: v6e-256}
  - {tpu: v5p-512}
  - {tpu: v5p-512, twisted: true}
  - {tpu: v5p-512, failed_links: [[0, z]]}
