# Two tiers of 512-port switches, in eight planes.
{level: flow, radix: 512, planes: 8, pattern: permutation, flow_bytes: 1GB}
