"""The engine's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

PHASE_SECONDS = Histogram(
    "keiki_engine_phase_seconds",
    "Time per phase: dump (the source's pause), load, store, restore and boot",
    ["phase"],
    buckets=(0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 15, 60),
)
RESTORED_BYTES = Counter(
    "keiki_restored_memory_bytes",
    "Memory given to restored machines: shared with a zygote, or read plainly by CRIU",
    ["how"],
)
REGIONS_PLACED = Counter(
    "keiki_zygote_regions",
    "Regions that restores took from a zygote: moved into place, or copied when that failed",
    ["how"],
)
SPARES = Gauge("keiki_spares", "Restores that are parked for a create to take")
SPARES_TAKEN = Counter(
    "keiki_spares_taken", "Creates that found a restore of their template parked"
)
DUMP_RETRIES = Counter("keiki_dump_retries", "Dumps that failed and were tried again")

for _how in "shared", "plain":
    RESTORED_BYTES.labels(_how)
for _how in "moved", "copied":
    REGIONS_PLACED.labels(_how)
