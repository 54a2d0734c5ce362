"""Which of a draft's arms suit a machine, by the estimates that `plan` shows."""

from sweeps.config.sweep_file import SweepFile
from sweeps.preflight.preparation import Site, prepare
from sweeps.resources.placement import RESERVED_MB, Machine
from sweeps.wording import memory
from trainables.estimates.footprint import room_for


def unsuited_arms(file: SweepFile, machine: Machine) -> dict[str, str]:
    """Why each should be left out. Of the model, only the configuration and the tokenizer are fetched."""
    preparation = prepare(file, site=Site(planned_for=machine))
    manifest, reasons = preparation.manifest, {}
    device = manifest.placement.device
    room = manifest.memory_limit_mb or machine.free_memory_mb - RESERVED_MB
    for arm, coverage in preparation.coverages.items():
        needs = [room_for(manifest.footprint(point).total, device) for point in coverage.points]
        # Under a limit, the search itself keeps to the settings that fit.
        if arm in manifest.search.left_out or (not manifest.memory_limit_mb and max(needs) > room):
            needed = min(needs) if manifest.memory_limit_mb else max(needs)
            reasons[arm] = f"it needs {memory(needed)}, and there is room for {memory(room)}"
    if device != "cuda" and "lora" in file.sweep.arms.keys() - reasons:
        reasons.setdefault("qlora", "without a CUDA GPU it is slower than lora, which fits")
    return reasons
