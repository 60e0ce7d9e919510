# Seven hosts send to one. The last flow is a bystander between the same two leaves.
transport: [mrc, ecmp_roce_pfc]
radix: 16
seeds: 10
flows:
  - {src: 8, dst: 0}
  - {src: 9, dst: 0}
  - {src: 10, dst: 0}
  - {src: 11, dst: 0}
  - {src: 12, dst: 0}
  - {src: 13, dst: 0}
  - {src: 14, dst: 0}
  - {src: 15, dst: 1}
