"""TPU generations. Figures are per chip; `docs/hardware.md` gives each one's source."""

from dataclasses import dataclass

from byways.cluster.calibration import PCIE_EFFICIENCY, TUNINGS, Tuning

MIB = 2**20
GIB = 2**30

# Published: a vector register, and a tile of HBM, is SUBLANES x LANES words of 32 bits.
LANES = 128
SUBLANES = 8

# Published, in JAX's `pltpu.get_tpu_info`. Other chips are assumed to run int4 as they do int8.
_INT4_FLOPS_PER_SECOND = {"v5e": 788e12, "v5p": 1840e12, "v6e": 3680e12}


@dataclass(frozen=True)
class Chip:
    """One TPU generation. Every figure is published unless marked otherwise."""

    name: str
    device_kind: str
    cores: int  # TensorCores
    devices: int  # JAX devices per chip
    torus_rank: int  # 0: a switch joins all the chips of a slice
    pod_chips: int
    bf16_flops_per_second: float
    int8_flops_per_second: float
    fp8_flops_per_second: float
    hbm_bytes: int
    hbm_bytes_per_second: float
    ici_link_bytes_per_second: float  # usable rate of one link, one way
    pcie_bytes_per_second: float
    dcn_gbps: float  # gigabits a second
    mxu_size: int  # the side of its systolic array
    vmem_bytes: int  # of one device
    usable_hbm_bytes: int  # of one device, as the TPU compiler reports it
    usd_per_hour: float  # on demand
    tuning: Tuning  # fitted

    @property
    def is_megacore(self) -> bool:
        """Whether a device has two cores. Each has its own VMEM, so they share values in HBM."""
        return self.cores > self.devices

    @property
    def device_hbm_bytes_per_second(self) -> float:
        """What one device's kernels achieve."""
        return self.hbm_bytes_per_second / self.devices * self.tuning.hbm_efficiency

    @property
    def achieved_pcie_bytes_per_second(self) -> float:
        """What one chip's copies achieve, one way."""
        return self.pcie_bytes_per_second * PCIE_EFFICIENCY.get(self.name, 1)

    @property
    def die_link_bytes_per_second(self) -> float:
        """The link between two devices of one chip: six ICI links (assumed: one way each)."""
        return 6 * self.ici_link_bytes_per_second

    def matmul_flops_per_second(self, dtype: str) -> float:
        """Peak MXU rate of one device for operands of `dtype`. f32 multiplies at the bf16 rate."""
        if dtype in ("int4", "uint4", "int2", "uint2") and self.name in _INT4_FLOPS_PER_SECOND:
            return _INT4_FLOPS_PER_SECOND[self.name] / self.devices
        if dtype in ("int8", "uint8", "int4", "uint4", "int2", "uint2"):
            return self.int8_flops_per_second / self.devices
        if dtype.startswith(("float8", "float4")):
            return self.fp8_flops_per_second / self.devices
        return self.bf16_flops_per_second / self.devices


# A type with no published rate of its own is assumed to run at the bf16 rate.
CHIPS = {
    chip.name: chip
    for chip in (
        Chip(
            name="v4",
            device_kind="TPU v4",
            cores=2,
            devices=1,
            torus_rank=3,
            pod_chips=4096,
            bf16_flops_per_second=275e12,
            int8_flops_per_second=275e12,
            fp8_flops_per_second=275e12,  # assumed
            hbm_bytes=32 * GIB,
            hbm_bytes_per_second=1200e9,
            ici_link_bytes_per_second=45e9,
            pcie_bytes_per_second=16e9,
            dcn_gbps=50,  # assumed: as v5p
            mxu_size=128,
            vmem_bytes=32 * MIB,
            usable_hbm_bytes=round(30.75 * GIB),
            usd_per_hour=3.22,  # assumed
            tuning=TUNINGS["v4"],
        ),
        Chip(
            name="v5e",
            device_kind="TPU v5 lite",
            cores=1,
            devices=1,
            torus_rank=2,
            pod_chips=256,
            bf16_flops_per_second=197e12,
            int8_flops_per_second=393e12,
            fp8_flops_per_second=197e12,  # assumed
            hbm_bytes=16 * GIB,
            hbm_bytes_per_second=819e9,
            ici_link_bytes_per_second=45e9,
            pcie_bytes_per_second=16e9,
            dcn_gbps=25,
            mxu_size=128,
            vmem_bytes=128 * MIB,
            usable_hbm_bytes=round(15.75 * GIB),
            usd_per_hour=1.20,
            tuning=TUNINGS["v5e"],
        ),
        Chip(
            name="v5p",
            device_kind="TPU v5",
            cores=2,
            devices=1,
            torus_rank=3,
            pod_chips=8960,
            bf16_flops_per_second=459e12,
            int8_flops_per_second=918e12,
            fp8_flops_per_second=459e12,
            hbm_bytes=96 * GIB,
            hbm_bytes_per_second=2765e9,
            ici_link_bytes_per_second=90e9,
            pcie_bytes_per_second=16e9,
            dcn_gbps=50,
            mxu_size=128,
            vmem_bytes=128 * MIB,
            usable_hbm_bytes=round(95.74 * GIB),
            usd_per_hour=4.20,
            tuning=TUNINGS["v5p"],
        ),
        Chip(
            name="v6e",
            device_kind="TPU v6 lite",
            cores=1,
            devices=1,
            torus_rank=2,
            pod_chips=256,
            bf16_flops_per_second=918e12,
            int8_flops_per_second=1836e12,
            fp8_flops_per_second=918e12,
            hbm_bytes=32 * GIB,
            hbm_bytes_per_second=1638e9,
            ici_link_bytes_per_second=90e9,
            pcie_bytes_per_second=32e9,
            dcn_gbps=100,
            mxu_size=256,
            vmem_bytes=128 * MIB,
            usable_hbm_bytes=round(31.25 * GIB),
            usd_per_hour=2.70,
            tuning=TUNINGS["v6e"],
        ),
        Chip(
            name="tpu7x",
            device_kind="TPU7x",
            cores=2,
            devices=2,
            torus_rank=3,
            pod_chips=9216,
            bf16_flops_per_second=2307e12,
            int8_flops_per_second=2307e12,  # assumed
            fp8_flops_per_second=4614e12,
            hbm_bytes=192 * GIB,
            hbm_bytes_per_second=7380e9,
            ici_link_bytes_per_second=90e9,
            pcie_bytes_per_second=32e9,  # assumed: as v6e
            dcn_gbps=100,
            mxu_size=256,
            vmem_bytes=64 * MIB,
            usable_hbm_bytes=round(94.75 * GIB),
            usd_per_hour=12.00,
            tuning=TUNINGS["tpu7x"],
        ),
    )
}
