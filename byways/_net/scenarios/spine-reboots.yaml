# Four of eight spines reboot in turn. RoCE's flows on them wait for a timeout.
transport: [mrc, ecmp_roce_pfc]
radix: 16
pattern: permutation
flow_bytes: 32MB
faults:
  - switch-reboot spine=0 at=200us
  - switch-reboot spine=1 at=700us
  - switch-reboot spine=2 at=1200us
  - switch-reboot spine=3 at=1700us
